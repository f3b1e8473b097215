"""Tell stuck from slow, given each rank's `State`. A rank whose state is None computes or has not answered."""

import itertools
from collections.abc import Sequence

from .protocol import Key, State


def _count(state: State, group: str) -> int | None:
    """How many collectives this rank has entered on a group; None if its recorder no longer says."""
    return max((n for g, n in state.calls if g == group), default=None if state.forgetful else 0)


def _absent(state: State, key: Key, call: str) -> bool:
    """Whether a member of the group has not entered this collective, or has entered another in its place."""
    if key[0] not in state.groups:
        return False
    if key in state.calls:
        return state.calls[key] != call
    return (_count(state, key[0]) or 0) < key[1]


def out_of_step(states: Sequence[State]) -> bool:
    """Whether ranks that have all finished disagree on the collectives they made."""
    if len({state.groups_made for state in states}) > 1:
        return True
    for group in {group for state in states for group, _ in state.calls}:
        if len({_count(state, group) for state in states if group in state.groups} - {None}) > 1:
            return True
    pairs = itertools.combinations(states, 2)
    return any(b.calls.get(key, call) != call for a, b in pairs for key, call in a.calls.items())


def stuck(states: Sequence[State | None], finished: Sequence[bool]) -> bool:
    """Whether some wait can never end. States are not taken at one instant, so see it twice before acting."""
    known = [state for state in states if state]
    done = [state for state, over in zip(states, finished, strict=True) if state and over]
    pending = [(key, state.calls[key]) for state in known for key in state.pending]
    if any(_absent(state, key, call) for key, call in pending for state in done):
        return True  # a member has left the cell without it
    if len(known) < len(states) or not all(s.waits_in or over for s, over in zip(known, finished, strict=True)):
        return False  # a rank that computes may still join
    if any(not any(_absent(state, key, call) for state in known) for key, call in pending):
        return False  # every member is in it: slow, not stuck
    # The recorder has nothing on send, recv and new_group.
    unrecorded = [s for s, over in zip(known, finished, strict=True) if not over and not s.pending]
    calls = {state.waits_in for state in unrecorded}
    if "synchronize" in calls:
        return False  # waits for its own GPU
    if calls == {"new_group"}:
        return len({state.groups_made for state in known}) > 1
    if len(unrecorded) > 1:  # they may be talking to each other, unless all of them listen or all of them send
        return calls in ({"recv"}, {"send"}) and len(unrecorded) < len(states)
    if calls - {"recv", "send", "wait"}:  # in a collective that is not recorded yet: NCCL is still connecting
        return len(done) == len(states) - 1
    return bool(unrecorded or pending) or out_of_step(known)


def describe(state: State | None, finished: bool, with_last_call: bool) -> str:
    """What one rank is doing, to follow `rank 0`."""
    if state is None:
        return "finished the cell" if finished else "is running, or does not answer"
    oldest = min(state.pending, default=None)
    call = f"{state.calls[oldest]} (collective {oldest[1]} of group {oldest[0]})" if oldest else None
    if finished:
        last = next(reversed(state.calls), None) if with_last_call else None
        if call or not last:
            return f"finished the cell with {call} still open" if call else "finished the cell"
        return f"finished the cell; its last call was {state.calls[last]} (collective {last[1]} of group {last[0]})"
    if state.lock:
        doing = f"waits for the build lock {state.lock}"
    else:
        doing = f"waits in {call or state.waits_in}" if call or state.waits_in else "is running"
    return f"{doing} at {state.where}" if state.where else doing
