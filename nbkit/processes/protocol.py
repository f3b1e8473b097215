"""What a rank tells the kernel."""

from dataclasses import dataclass

Key = tuple[str, int]  # a process group's name, and a collective's number within it


@dataclass(frozen=True)
class State:
    """Which collectives a rank has entered, and what its main thread does."""

    groups: frozenset[str]  # that it belongs to
    groups_made: int  # calls of `new_group`, which every rank has to make
    calls: dict[Key, str]  # the latest collectives; members that agree have equal descriptions
    pending: frozenset[Key]
    forgetful: bool  # older collectives have left the recorder
    waits_in: str | None  # the torch.distributed function that blocks it
    where: str  # the user's line of code
    lock: str | None  # the build lock that it waits for


@dataclass(frozen=True)
class Failure:
    kind: str  # the exception's class
    message: str
    traceback: str  # without the last line

    @property
    def reason(self) -> str:
        return f"{self.kind}: {self.message}" if self.message else self.kind


@dataclass(frozen=True)
class Reply:
    failure: Failure | None
    state: State | None  # None if the engine itself failed
    published: bool  # output is on its way, on another channel
