"""Check a request for ranks, and only then start them."""

import contextlib
import os
import pickle
import sys
import warnings
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .config.setup import Setup
from .engines.deepspeed.config import Resolved
from .errors import RankError, SetupError, TooLargeError
from .models.info import RANK_OVERHEAD, Facts
from .models.tiny_models import TINY
from .runtime import placement as devices
from .runtime.pickling import for_ranks
from .runtime.pins import overlay, parse
from .runtime.placement import Placement
from .runtime.pool import Pool, pool_for
from .runtime.world import Group

# Both are by pool, since another parent may have other releases or another hub cache.
_facts: dict[tuple, Facts] = {}
_accepted: dict[tuple, Any] = {}  # models whose weights are here, and configs that DeepSpeed has read


def ask(group: Group, target: str, *args: Any, **options: Any) -> list[Any]:
    """Call a function of `nbkit.worker`. What it refuses is refused here, without a traceback from the ranks."""
    try:
        return group.call(f"nbkit.worker.{target}", *args, **options)
    except RankError as error:
        if group.running and all(reason.startswith("SetupError: ") for reason in error.reasons):
            where = f"On {group.pool.names[group.placement.hosts[error.ranks[0]]]}: " if group.pool.cluster else ""
            raise SetupError(where + error.reasons[0].removeprefix("SetupError: ")) from None
        raise


@dataclass
class Started:
    group: Group
    versions: dict[str, str]
    adjustments: list[str]


class Request:
    """Ranks that can be started. Making one raises `SetupError` if they cannot, and touches no running rank."""

    def __init__(
        self, setup: Setup | None, placement: Placement, pins: Sequence[str], replaced: Sequence[Group] = ()
    ) -> None:
        """The memory of the ranks in `replaced` counts as free."""
        if sys.platform != "linux":
            raise SetupError("Ranks need Linux. Use WSL on Windows; on macOS, a container or a remote Jupyter server.")
        self.setup = setup.replace() if setup else None  # reads the config file as it is now
        self.pins, self._cluster = parse(pins), placement.cluster
        self.facts: Facts | None = None
        self.resolved: Resolved | None = None
        self._scout: Group | None = None
        self._replaced = [group for group in replaced if group.placement.cluster is self._cluster]
        holder = object()
        # A Slurm job is given back once every request on it has been released or dropped.
        self.release = weakref.finalize(self, self._cluster.release, holder) if self._cluster else lambda: None
        try:
            self._check(placement, holder)
        except BaseException:
            self.release()
            raise
        finally:
            self._replaced = []

    def _check(self, placement: Placement, holder: object) -> None:
        if not self._cluster:
            self.placement = placement
            self._check_hosts(0)
        self._overlay: Sequence[str] = overlay(self.pins)  # also for a cluster, whose nodes may only share our cache
        if self._cluster:
            self.placement, self._overlay = placement.claimed(holder), self.pins
        self._check_imports()
        try:
            if self._cluster:
                self._check_hosts(0)
            if self.setup:
                self._check_setup(self.setup)
        except RankError as error:
            if not (error.ranks and self._scout and self._scout.pids):  # the parent's or the network's fault
                raise
            raise SetupError(f"The model cannot be built. It failed {error}") from None
        finally:
            if self._scout:
                self._scout.stop(wait=False)

    @property
    def _pool(self) -> Pool:
        environ = self.placement.parent_environ() | {"NBKIT_PINS": " ".join(self.pins)}
        return pool_for("nbkit.engines.deepspeed.preload:preload", environ, self._overlay, self._cluster)

    @property
    def _most_on_a_host(self) -> int:
        return max(part.size for part in self.placement.parts.values())

    def _check_imports(self) -> None:
        pool = self._pool
        try:
            pool.connect()
        except RankError as error:
            if self._cluster:
                raise SetupError(str(error)) from None
            if not self.pins:
                raise
            raise SetupError(
                f"{', '.join(self.pins)} cannot be imported beside the installed torch, transformers and PEFT. "
                f"Pin a later release. The import ended with:\n{pool.last_words}"
            ) from None

    def _ask_scout(self, target: str, *args: Any) -> Any:
        """Work that needs the heavy libraries runs on a throw-away rank on each host, which stays off the GPUs."""
        if not self._scout:
            self._pool.keep_spares(self._most_on_a_host + 1)
            self._scout = Group(self._pool, self.placement.scouts())
            self._scout.join()
            ask(self._scout, "start:connect", "cpu", [])
        return ask(self._scout, target, *args)[0]

    def _check_setup(self, setup: Setup) -> None:
        size, on_gpu = self.placement.size, self.placement.kind == "cuda"
        if self.placement.kind == "sim" and (setup.stage < 3 or setup.tp > 1):
            # Moving a module there replaces its parameters, and the optimizer would go on with the old ones.
            raise SetupError("The simulated device runs only stage 3, without TP. Use device='cpu' for the rest.")
        source = setup.source
        files = [Path(source), Path(source, "config.json")] if isinstance(source, str) else []
        try:
            model = for_ranks((source, [(os.path.abspath(f), os.path.getmtime(f)) for f in files if os.path.exists(f)]))
        except Exception as error:
            raise SetupError(f"{setup.model_name} cannot be sent to the ranks: {error}") from None
        key = (self._pool.home, model, repr(setup.lora))
        if key not in _facts or callable(source):  # what a function builds may depend on any file or variable
            if len(_facts) >= 32:
                _facts.clear()
            _facts[key] = self._ask_scout("survey:survey", setup)
        self.facts = _facts[key]
        self.resolved = Resolved(setup, self.facts, size, on_gpu)
        self._check_hosts(self.facts.host_bytes(setup, size, on_gpu))
        if on_gpu and not self._cluster and (needed := self.facts.gpu_bytes(setup, size)) > devices.largest_gpu():
            raise TooLargeError(
                f"Each of {size} ranks needs {tqdm.format_sizeof(needed, 'B')} or more on its GPU; the largest has "
                f"{tqdm.format_sizeof(devices.largest_gpu(), 'B')}. Use more ranks, a higher stage, offload or LoRA."
            )
        if setup.deepspeed is not None:
            config = self.resolved.config
            if ignored := self._once(pickle.dumps(config), "schema:check_config", config):
                warnings.warn(f"DeepSpeed ignores these keys of the config: {', '.join(ignored)}", stacklevel=5)
        if isinstance(source, str):
            self._once(model, "survey:fetch_weights", setup)

    def _once(self, key: bytes, target: str, *args: Any) -> Any:
        if (asked := (self._pool.home, *self.placement.parts, key)) not in _accepted:
            _accepted[asked] = self._ask_scout(target, *args)
        return _accepted[asked]

    def _check_hosts(self, model_bytes: int) -> None:
        """Each host has to have the memory for its ranks, and their working directory."""
        parts = self.placement.parts
        ranks = [pair for g in self._replaced if g.running for pair in zip(g.placement.hosts, g.pids, strict=True)]
        pids = {host: [pid for its_host, pid in ranks if its_host == host] for host in parts}
        seen = self._pool.look(pids) if self._cluster else [devices.look(pids[0], os.curdir)]
        for (host, part), (free, has_directory) in zip(parts.items(), seen, strict=True):
            where = f" on {self._cluster.hosts[host].name}" if self._cluster else ""
            if self._cluster and not has_directory:
                raise SetupError(
                    f"There is no folder {self._cluster.directory()}{where} for the ranks to work in. Make it, or name "
                    f"another: nbkit.{type(self._cluster.spec).__name__}(..., directory=...)."
                )
            share = model_bytes * part.size // self.placement.size
            if (needed := share + part.size * RANK_OVERHEAD) > free:
                amounts = [tqdm.format_sizeof(n, "B") for n in (needed, share, free)]
                raise TooLargeError(
                    f"{part.size} ranks{where} need at least {amounts[0]} of host memory ({amounts[1]} for the model "
                    f"and its training state), and {amounts[2]} is free. Use fewer ranks, a higher stage, "
                    "LoRA or a smaller model; nbkit.plan gives the table without running."
                )

    def start(self) -> Started:
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.release)
            pool = self._pool
            group = Group(pool, self.placement, last_request="nbkit.table.on_rank:every_table")
            on_failure.callback(group.stop)
            group.owner = self
            group.join()
            for name in TINY if self._cluster else ():  # a notebook may send its ranks the path from `nbkit.tiny`
                group.call("nbkit.models.tiny_models:tiny", name)
            pinned = [pin.partition("==")[0] for pin in self.pins]
            versions, adjustments = ask(group, "start:connect", self.placement.kind, pinned)[0]
            if self.resolved:
                adjustments += (
                    self.resolved.adjustments + ask(group, "build:build", self.setup, self.resolved.config)[0]
                )
            on_failure.pop_all()
        pool.keep_spares_soon(self._most_on_a_host + 2)  # two more let quick switches overlap with the next start
        return Started(group, versions, adjustments)


@contextlib.contextmanager
def throw_away() -> Iterator[Group]:
    """One rank on the CPU, for work that needs the heavy libraries."""
    group = Request(None, Placement("cpu", 1), ()).start().group
    try:
        yield group
    finally:
        group.stop(wait=False)
