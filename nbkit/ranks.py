"""`launch`, and the `Ranks` handle that it returns."""

import contextlib
import copy
import importlib.metadata
import itertools
import math
import os
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import pandas as pd
from tqdm import tqdm

from . import magic, pitfalls, verification
from .columns import label
from .config.cluster import SSH, Slurm
from .config.facts import Facts
from .config.feed import Feed, Place
from .config.setup import Amount, Count, Index, Setup, validated
from .engines.deepspeed import releases
from .errors import RankError, SetupError, name_ranks, one_of, suggest
from .launcher import Request, Started, ask
from .processes import interrupts
from .processes.cluster import choose
from .processes.console import StatusLine
from .processes.devices import SHARED_GPUS, Placement
from .processes.group import Group
from .processes.pins import parse
from .table import EVENT_COLUMNS, assemble, to_table
from .views import summary
from .views.source import Switches

FINISH_STEP_SECONDS = 5.0  # how long an interrupt of `train` waits for the step under way


def launch(
    setup: Setup | None = None,
    world_size: int = 2,
    *,
    device: str | Sequence[int] = "auto",
    pins: Sequence[str] = (),
    cluster: SSH | Slurm | Sequence[str] | str | os.PathLike | None = None,
) -> "Ranks":
    """Start `world_size` real DeepSpeed ranks. With no setup they are bare: a process group and nothing else.

    `device` is `"auto"` (`NBKIT_DEVICE`; else GPUs if each rank can have one; else the CPU), `"cpu"`, `"cuda"` or
    a list of GPU indices. `pins` are older releases for these ranks alone, such as `["deepspeed==0.14.2"]`.
    `cluster` puts them on other machines: a list of SSH hosts, a hostfile, `"slurm"`, an `SSH` or a `Slurm`.
    Running a notebook cell again closes the ranks that it launched before.

    >>> ranks = nbkit.launch(nbkit.Setup("tiny-llama", stage=3), world_size=2)
    """
    if not isinstance(setup, Setup | None):
        raise SetupError(f"launch takes a Setup, not a {type(setup).__name__}: launch(nbkit.Setup(model, ...)).")
    placement = choose(device, validated("world_size", world_size, Count), cluster)
    return _launch(setup, placement, pins, by_user=True)


def _launch(setup: Setup | None, placement: Placement, pins: Sequence[str], by_user: bool) -> "Ranks":
    earlier = magic.launched_by_this_cell()
    _check_release(setup, placement, pins)
    request = Request(setup, placement, pins, [ranks._started.group for ranks in earlier])
    for ranks in earlier:
        ranks.close()
    ranks = Ranks(request)
    magic.track(ranks, ranks._run_cell, by_user)
    return ranks


def _check_release(setup: Setup | None, placement: Placement, pins: Sequence[str], on_hosts: str = "") -> None:
    """Refuse TP on a DeepSpeed that cannot build it. `on_hosts` is a cluster's own release, if that is known."""
    if not setup or setup.tp == 1:
        return
    pinned = dict(pin.split("==") for pin in parse(pins))
    installed = on_hosts if placement.cluster else importlib.metadata.version("deepspeed")
    if version := pinned.get("deepspeed", installed):
        releases.check_tp(version, setup.tp)


class Ranks:
    """A handle to live ranks, from `launch`. It outlives its processes: `switch` and `restart` replace them.

    >>> with nbkit.launch(nbkit.Setup("tiny-qwen2")) as ranks:
    ...     table = ranks.partitions()
    """

    def __init__(self, request: Request) -> None:
        self._lock = threading.RLock()  # the explorer calls from its own thread
        self._cells = itertools.count(1)
        self._request: Request = request
        self._generation = -1
        self._closed = False
        self._start(request)

    @property
    def setup(self) -> Setup | None:
        """What runs now; None for bare ranks.

        >>> ranks.setup.stage
        """
        return self._request.setup

    @property
    def world_size(self) -> int:
        """>>> assert ranks.run("world_size")[0] == ranks.world_size"""
        return self._request.placement.size

    @property
    def device(self) -> str:
        """`"cpu"`, `"cuda"` or `"sim"`.

        >>> use_cpu = ranks.device == "cpu"
        """
        return self._request.placement.kind

    @property
    def pins(self) -> tuple[str, ...]:
        """>>> assert ranks.switch(pins=["peft==0.9.0"]).pins == ("peft==0.9.0",)"""
        return self._request.pins

    @property
    def _facts(self) -> Facts | None:
        return self._request.facts

    @property
    def versions(self) -> dict[str, str]:
        """The releases that the ranks really imported.

        >>> ranks.versions["deepspeed"]
        """
        return dict(self._started.versions)

    @property
    def adjustments(self) -> list[str]:
        """Everything that nbkit changed, in config or in code, to make the setup run correctly.

        >>> print(*ranks.adjustments, sep="\\n")
        """
        return list(self._started.adjustments)

    @property
    def config(self) -> dict[str, Any]:
        """The DeepSpeed config in use, to take to a real job.

        >>> json.dump(ranks.config, open("ds_config.json", "w"), indent=2)
        """
        if not self._request.resolved:
            raise SetupError("Bare ranks have no config. Launch with a setup, or `switch(model=...)`.")
        return copy.deepcopy(self._request.resolved.config)

    def _start(self, request: Request) -> None:
        shared_before = self._generation >= 0 and self._request.placement.shares_gpus
        self._started: Started = request.start()
        if (
            request.placement.shares_gpus
            and not shared_before
            and threading.current_thread() is threading.main_thread()
        ):
            print(SHARED_GPUS)
        self._request, self._closed = request, False
        self._generation += 1
        self._steps = 0
        self._places: list[Place] = []
        magic.set_open(self, True)

    @contextlib.contextmanager
    def _live(self) -> Iterator[Group]:
        with self._lock:
            if not self._started.group.running:
                how = "were closed" if self._closed else "were stopped after a failure or an interrupt"
                raise RankError(f"These ranks {how}. `restart()` starts fresh ones.", range(self.world_size))
            try:
                yield self._started.group
            except RankError as error:
                self._explain(error)
                raise

    def _explain(self, error: RankError) -> None:
        diagnosis = pitfalls.explain(str(error))
        if self._generation and any(reason.startswith("NameError") for reason in error.reasons):
            error.add("These ranks are fresh: `switch()` and `restart()` start new processes, without your variables.")
        if ids := {int(found) for reason in error.reasons for found in re.findall(r"\{'id': (\d+),", reason)}:
            group = self._started.group
            tables = ask(group, "inspection:every_table") if group.running else group.last_answers
            # `engine` comes last, so that its names win, as they do in `partitions()`.
            ordered = [named[of]["rows"] for named in filter(None, tables) for of in sorted(named, key="engine".__eq__)]
            names = {row["ds_id"]: row["parameter"] for rows in ordered for row in rows if row["ds_id"] in ids}
            for ds_id, name in sorted(names.items()):
                error.add(f"ZeRO-3's 'id': {ds_id} is {name}.")
        if diagnosis:
            error.add(diagnosis)

    def run(
        self,
        code_or_function: str | Callable,
        *args: Any,
        on: int | Sequence[int] | None = None,
        timeout: float | None = None,
    ) -> list[Any]:
        """Run code or call a function on every rank, or on those in `on`. Returns a list, one value a rank.

        Code gives its last expression, and its variables persist. A function sees the rank's `rank`, `model` and
        `engine`, and the notebook's other values. There is no time limit unless `timeout` sets one, in seconds.

        >>> ranks.run(lambda: (rank, model.lm_head.weight.shape))
        """
        if not callable(code_or_function) and (args or not isinstance(code_or_function, str)):
            raise SetupError("run takes a string of code, or a function and its arguments.")
        return self._execute("execute", code_or_function, args, on=on, timeout=timeout)

    def _run_cell(self, code: str, pushed: dict[str, Any], pulled: list[str], on: list[str] | None) -> list[Any]:
        return self._execute("execute_cell", code, pushed, pulled, on=on)

    def _execute(self, how: str, *args: Any, on: Any, timeout: float | None = None) -> list[Any]:
        if on is not None:
            on = list(validated("on", on if hasattr(on, "__iter__") else [on], tuple[Index, ...]))
            if not on or len(set(on)) < len(on) or max(on) >= self.world_size:
                raise SetupError(f"on={on} must name different ranks out of {one_of(range(self.world_size))}.")
        timeout = validated("timeout", timeout, Amount | None)
        with self._live() as group:
            name = f"<cell {next(self._cells)}>"
            return group.call(f"nbkit.processes.agent:{how}", name, *args, on=on, timeout=timeout)

    def run_script(self, path: str | os.PathLike, *argv: object) -> None:
        """Run an unmodified training script as `__main__`, with the environment that `torchrun` would give it.

        Afterwards, and after a failure, its last engine is `engine` and its globals are the ranks' variables; so are
        the Trainers and modules in a function that failed. Call `restart()` before you run it again.

        >>> nbkit.launch().run_script("train.py", "--deepspeed", "zero3.json")
        """
        path = str(validated("path", path, Path))
        if not self._request.placement.cluster:  # whose hosts have their own folders
            path = os.path.abspath(os.path.expanduser(path))
        self._ask("script:run", path, [str(argument) for argument in argv])

    def partitions(self, of: str = "engine") -> pd.DataFrame:
        """The partition table, one row per (parameter, rank), of the engine, Trainer or module named `of`.

        It runs no collective and changes nothing. After a failure has stopped the ranks, it is their last state.

        >>> ranks.partitions().groupby("global_rank").param_bytes.sum()
        """
        table, _ = self._read(validated("of", of, str))
        return table

    def _read(self, of: str) -> tuple[pd.DataFrame, bool]:
        """Return the table of `of`, and whether nbkit built `of` from the setup."""
        with self._lock:
            answers = self._last_answers(of) or self._ask("inspection:table", of, limit=math.inf)
        rows = [answer["rows"] for answer in answers]
        own = bool(self.setup and answers[0]["own"])
        caption = self.setup.label if self.setup and own else next((r[0]["setup"] for r in rows if r), "")
        return to_table(rows, label(caption, self.world_size)), own

    def _last_answers(self, of: str) -> list[dict[str, Any]]:
        """Return what the ranks said of `of` just before a failure stopped them; nothing while they run."""
        answers = [tables[of] for tables in self._started.group.last_answers if of in (tables or {})]
        answered = {row["global_rank"] for answer in answers for row in answer["rows"][:1]}
        if answers and (lost := set(range(self.world_size)) - answered):
            warnings.warn(f"The table lacks {name_ranks(lost)}, which could no longer answer.", stacklevel=4)
        return answers

    def _events(self, of: str) -> list[list[tuple]]:
        if answers := self._last_answers(of):
            return [answer["events"] for answer in answers]
        return self._ask("inspection:events", of, limit=math.inf)

    def trace(self, code: str | Callable | None = None, of: str = "engine") -> pd.DataFrame:
        """Every fetch, prefetch and release of `of`'s stage-3 parameters, during one `train` step or during `code`.

        `event` is also `"wait"`, when a gather is waited for, and `"held"`, for what was whole from the start. If the
        code fails, you get the events up to then, and the error is printed and kept in `.attrs["error"]`.

        >>> nbkit.plot.trace(ranks.trace())
        """
        of, failure = validated("of", of, str), None
        not_stage_3 = SetupError(f"Stage 3 manages no parameter of {of}, so there is nothing to trace. Use stage=3.")
        with self._lock:
            if code is None and not any(self._ask("inspection:has_stage_3", of)):
                raise not_stage_3
            if code is None and not self.setup:
                raise SetupError('These ranks are bare, so pass the code of a step: trace("trainer.train()").')
            self._ask("inspection:start_trace", of)
            try:
                try:
                    self.train(1) if code is None else self.run(code)
                except RankError as error:
                    failure = error
                by_rank = self._events(of)
            except (RankError, SetupError) as error:
                raise failure or error from None
            finally:
                if self._started.group.running:
                    self._ask("trace:stop")
        events = pd.DataFrame([event for of_rank in by_rank for event in of_rank], columns=EVENT_COLUMNS)
        if failure:
            if (events.phase == "before").all():
                raise failure
            events.attrs["error"] = str(failure)
            print(f"The trace ends where {name_ranks(failure.ranks)} failed: {failure.reasons[0]}", file=sys.stderr)
        elif events.empty and not any(self._ask("inspection:has_stage_3", of)):
            raise not_stage_3
        return events

    def verify(self, steps: int = 2, data: Any = None, *, adjusted: bool = True) -> pd.DataFrame:
        """Does this setup compute what one unpartitioned process does? A row per parameter, with `ok`.

        It compares losses, logits, gradients and updated weights, on fresh ranks: yours, and whatever you did to
        them, play no part. `data` is as for `train`. `adjusted=False` leaves out nbkit's repairs, to show what
        DeepSpeed alone makes of the setup.

        >>> assert ranks.verify().ok.all()
        """
        steps = validated("steps", steps, Count)
        return verification.verify(self._request, self._feed("verify", data, []), steps, adjusted, self._gpu_memory())

    def gather(self, parameter: str, what: str = "weight", of: str = "engine") -> Any:
        """One parameter, whole across ZeRO and TP, as a CPU tensor. A tied parameter goes by any of its names.

        `what` may also be `"grad"` (between `backward` and `step`; before clipping), `"last_grad"` (see
        `keep_gradients`), `"fp32"` (the master copy) or an optimizer state such as `"exp_avg"`.

        >>> ranks.gather("lm_head.weight").shape
        """
        names = [validated(name, value, str) for name, value in (("parameter", parameter), ("what", what), ("of", of))]
        pieces = [piece for piece in self._ask("inspection:piece", *names, limit=math.inf) if piece]
        if not pieces:
            table = self.partitions(of).drop_duplicates("parameter")
            known = [*table.parameter, *itertools.chain.from_iterable(table.aliases)]
            raise SetupError(f"{of} has no parameter {parameter!r}. {suggest(parameter, known, limit=5)}")
        return assemble(pieces)

    def keep_gradients(self, on: bool = True) -> Self:
        """From now on, copy each engine's gradients to the host just before it steps, for `gather`'s `"last_grad"`.

        This is the way to see them under a Trainer, which steps inside `backward`, before any callback.

        >>> ranks.keep_gradients().run_script("train.py", "--deepspeed", "zero3.json")
        >>> ranks.gather("lm_head.weight", "last_grad")
        """
        self._ask("gradients:keep", bool(on))
        return self

    def _ask(self, target: str, *args: Any, **options: Any) -> list[Any]:
        with self._live() as group:
            return ask(group, target, *args, **options)

    def train(self, steps: int = 1, data: Any = None) -> pd.DataFrame:
        """Take optimizer steps. Returns `step`, `loss` (the data-parallel mean), `grad_norm` and `seconds`.

        Without `data`, each rank repeats its own `batch`. `data` is a list or `Dataset` of examples, dealt out in
        order and cycled: texts, lists of token ids, or dicts of `text`, `messages` or the forward's arguments.
        `grad_norm` is before clipping, and NaN where fp16 overflowed and the step was skipped. An interrupt lets the
        step under way finish, for up to 5 s. After a step that was cut short, `train` asks for `restart()`.

        >>> ranks.train(steps=3, data=["Some text to learn.", "And some more."])
        """
        steps = validated("steps", steps, Index)
        rows: list[tuple] = []
        feed = self._feed("train", data, self._places)
        with self._live() as group, StatusLine() as bar:
            for done in range(steps):
                spent = sum(row[-1] for row in rows)
                bar.show(tqdm.format_meter(done, steps, spent, unit="step", ncols=80))
                with interrupts.delayed(FINISH_STEP_SECONDS):
                    losses, norms, seconds, notes = zip(*ask(group, "train:step", *feed.next_step()), strict=True)
                    self._steps += 1
                    feed.step_taken(notes[0])
                rows.append((self._steps, sum(losses) / len(losses), norms[0], max(seconds)))
        return pd.DataFrame(rows, columns=["step", "loss", "grad_norm", "seconds"])

    def _feed(self, caller: str, data: Any, places: list[Place]) -> Feed:
        if not self.setup:
            raise SetupError(f"{caller} needs a setup; these ranks are bare. Launch with one, or switch(model=...).")
        return Feed(data, self.setup, self.config, self.world_size, places)

    def switch(self, **changes: Any) -> Self:
        """Fresh processes for a changed setup. Takes `Setup`'s arguments, `world_size` and `pins`.

        An invalid change raises `SetupError` and leaves the running ranks alone.

        >>> ranks.switch(stage=2, offload="optimizer", world_size=4)
        """
        with self._lock:
            size = validated("world_size", changes.pop("world_size", self.world_size), Count)
            pins, setup = changes.pop("pins", self.pins), self.setup
            if changes and not setup and "model" not in changes:
                raise SetupError(f"Bare ranks have no setup whose {one_of(changes)} could change. Give a model= too.")
            if changes:
                setup = (setup or Setup(changes["model"])).replace(**changes)
            before = self._request
            _check_release(setup, before.placement, pins, "" if self.pins else self.versions["deepspeed"])
            request = Request(setup, before.placement.resized(size), pins, [self._started.group])
            self._started.group.stop(wait=self.device == "cuda")
            try:
                self._start(request)
            except RankError as error:
                error.add("The new ranks did not start. `restart()` brings back the setup from before.")
                raise
            before.release()
        return self

    def restart(self) -> Self:
        """Fresh processes for the same setup, also after a failure or `close()`.

        >>> ranks.restart().train(steps=1)
        """
        return self.switch()

    def close(self) -> None:
        """End the ranks, and give back their memory and their Slurm job. Other warm parents stay a while.

        >>> ranks.close()
        """
        with self._lock:
            self._closed = True
            magic.set_open(self, False)
            self._started.group.stop()
            self._request.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _gpu_memory(self) -> list[dict[str, Any] | None]:
        return self._ask("gpu_memory:read") if self._started.group.running and self.device == "cuda" else []

    def _summary(self, live: bool) -> summary.Summary:
        group, table, gpus = self._started.group, None, []
        if live and self._lock.acquire(timeout=1):  # a picture of busy ranks goes without memory
            with contextlib.ExitStack() as stack, contextlib.suppress(SetupError, RankError):
                stack.callback(self._lock.release)
                gpus = self._gpu_memory()
                table = self.partitions()
        state = "" if group.running else "closed" if self._closed else "stopped: call restart()"
        placement = self._request.placement
        return summary.Summary(
            setup=self.setup.label if self.setup else "bare",
            state=state,
            devices=[placement.describe(rank) for rank in range(placement.size)],
            backend=placement.backend + (f" ({placement.why})" if placement.why else ""),
            versions=self.versions,
            pins=self.pins,
            adjustments=self.adjustments,
            table=table,
            gpus=gpus,
        )

    def __repr__(self) -> str:
        return self._summary(live=False).text()

    def _repr_html_(self) -> str:
        return self._summary(live=True).html()


class LiveSource:
    """Offer the object named `of` on live ranks to the explorer, as a `TableSource`."""

    def __init__(self, ranks: Ranks, of: str) -> None:
        self.handle, self._of = ranks, of
        self._own = False

    @classmethod
    def launch(cls, setup: Setup, world_size: int, of: str) -> Self:
        """Start ranks for the explorer alone. They do not take `%%ranks` from ranks that the user launched."""
        return cls(_launch(setup, choose("auto", world_size, None), (), by_user=False), of)

    def partitions(self) -> pd.DataFrame:
        table, self._own = self.handle._read(self._of)
        return table

    def switches(self) -> Switches | None:
        ranks, facts = self.handle, self.handle._facts
        if not (self._own and ranks.setup and facts):
            return None
        return Switches(
            setup=ranks.setup,
            world_size=ranks.world_size,
            world_sizes=list(range(1, 9)),
            facts=facts,
            can_step=True,
            notes=[],
            config=ranks.config,
            adjustments=ranks.adjustments,
            python=self._python(),
        )

    def apply(self, changes: dict[str, Any], step: bool) -> None:
        ranks = self.handle
        if changes or not ranks._started.group.running:
            ranks.switch(**changes)
        if step and not ranks._steps:
            ranks.train(steps=1)

    def _python(self) -> str:
        """Return the code that launches ranks like these and reads their table."""
        ranks = self.handle
        names, arguments = ["Lora", "Setup", "launch"], ["setup", f"world_size={ranks.world_size}"]
        if ranks.pins:
            arguments.append(f"pins={list(ranks.pins)}")
        if ranks.device == "sim":
            arguments.append("device='sim'")
        if cluster := ranks._request.placement.cluster:
            names.append(type(cluster.spec).__name__)
            arguments.append(f"cluster={cluster.spec!r}")
        lines = [f"from nbkit import {', '.join(names)}", "", f"setup = {ranks.setup!r}"]
        lines.append(f"ranks = launch({', '.join(arguments)})")
        if ranks._steps:
            lines.append(f"ranks.train(steps={ranks._steps})")
        lines.append("table = ranks.partitions()")
        return "\n".join(lines)
