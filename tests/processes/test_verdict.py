"""States that NCCL gives and gloo does not. test_faults.py has the real ranks."""

import pytest

from nbkit.processes.protocol import State
from nbkit.processes.verdict import stuck

FIRST = ("0 (nccl)", 1)


def rank(waits_in=None, entered=False, pending=False):
    calls = {FIRST: "all_reduce of 2 float"} if entered else {}
    return State(frozenset([FIRST[0]]), 1, calls, frozenset([FIRST] * pending), False, waits_in, "", None)


@pytest.mark.parametrize(
    ("states", "finished", "verdict"),
    [
        ([rank(entered=True, pending=True), rank()], [False, True], True),
        ([rank("all_reduce"), rank()], [False, True], True),
        ([rank("all_reduce"), rank("all_reduce")], [False, False], False),
        ([rank("all_reduce"), rank("synchronize", entered=True, pending=True)], [False, False], False),
        ([rank("synchronize", entered=True), rank(entered=True)], [False, True], False),
    ],
    ids=[
        "the host ran ahead of a lone collective",
        "one rank connects alone",
        "both connect",
        "one has connected first",
        "a long kernel",
    ],
)
def test_nccl(states, finished, verdict):
    assert stuck(states, finished) is verdict
