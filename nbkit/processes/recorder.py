"""Read a rank's `State` from torch's flight recorder and the main thread's stack. Safe from any thread."""

import functools
import json
import math
import os
import re
from traceback import FrameSummary
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.file_baton import FileBaton

from .frames import main_stack, users_line
from .protocol import Key, State

_c10d = torch._C._distributed_c10d
# gloo and NCCL each have a recorder, with the same format. A CPU build of torch has only the first.
_DUMPS = [getattr(_c10d, name) for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json") if hasattr(_c10d, name)]
_NEEDS_RESULT = re.compile(r"synchronize\(|\.(item|cpu|tolist)\(")
_work_wait, _baton_wait = dist.Work.wait, FileBaton.wait
_locks: list[str] = []
_last_probe: list[Any] = []


def _wait_for_peers(*args: Any, **kwargs: Any) -> Any:
    return _work_wait(*args, **kwargs)


def _wait_for_lock(baton: FileBaton) -> None:
    _locks.append(baton.lock_file_path)
    try:
        _baton_wait(baton)
    finally:
        _locks.pop()


def install() -> None:
    """Let a probe recognise the wait for peers, which is in C++, and the wait for another process's build."""
    dist.Work.wait, FileBaton.wait = _wait_for_peers, _wait_for_lock


def finish_collectives() -> None:
    """NCCL's `wait` only orders streams, so a request has not ended until the device is idle."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _progress() -> str:
    return json.dumps([json.loads(dump(False)).get("pg_status") for dump in _DUMPS])


def _describe(entry: dict) -> str:
    operation = entry["profiling_name"].partition(":")[2]
    if operation in ("all_reduce", "broadcast"):  # where members must agree on the tensor too
        numel = sum(map(math.prod, entry["input_sizes"]))
        return f"{operation} of {numel:,} {'/'.join(sorted(set(entry['input_dtypes']))).lower()}"
    return operation


def _collectives() -> tuple[dict[Key, str], frozenset[Key], bool]:
    calls, pending, forgetful = {}, set(), False
    for backend, dump in zip(("", " (nccl)"), _DUMPS, strict=False):
        entries = json.loads(dump()).get("entries", [])
        forgetful |= len(entries) >= int(os.environ["TORCH_FR_BUFFER_SIZE"])
        for entry in entries:
            if not entry["is_p2p"]:
                key = (entry["process_group"][0] + backend, entry["collective_seq_id"])
                calls[key] = _describe(entry)
                if not entry["retired"] and entry["state"] != "completed":  # gloo's stays "scheduled"
                    pending.add(key)
    return calls, frozenset(pending), forgetful


@functools.lru_cache(maxsize=1)
def _collectives_at(progress: str) -> tuple[dict[Key, str], frozenset[Key], bool]:
    return _collectives()


def _waits_in(stack: list[FrameSummary]) -> str | None:
    if not stack:
        return None
    if stack[0].name in ("_new_process_group_helper", "_store_based_barrier"):
        return "new_group"
    entered = [frame.name for frame in stack if frame.filename == dist.distributed_c10d.__file__]
    if stack[0].name == "_wait_for_peers":
        return entered[0] if entered else "wait"
    # NCCL blocks in a group's first call, and after that wherever the host needs a result.
    if torch.cuda.is_initialized() and (entered or _NEEDS_RESULT.search(stack[0].line or "")):
        return entered[0] if entered else "synchronize"
    return None


def state(stack: list[FrameSummary]) -> State:
    calls, pending, forgetful = _collectives_at(_progress())
    if pending:  # an entry retires a moment after the counters move
        _collectives_at.cache_clear()
    world = dist.distributed_c10d._world
    names = list(world.pg_names.values())
    return State(
        groups=frozenset([*names, *(f"{name} (nccl)" for name in names)]),
        groups_made=world.group_count,
        calls=calls,
        pending=pending,
        forgetful=forgetful,
        waits_in=_waits_in(stack),
        where=users_line(stack),
        lock=_locks[-1] if _locks else None,
    )


def probe() -> State | None:
    """The state; or None, which costs a training step next to nothing, while collectives keep completing."""
    before, _last_probe[:] = list(_last_probe), [_progress()]
    return state(main_stack()) if before == _last_probe else None
