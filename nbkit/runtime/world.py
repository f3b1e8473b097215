"""One generation of ranks: engines from a pool, joined in a process group."""

import os
import sys
import warnings
import weakref
from collections.abc import Iterator, Sequence
from concurrent import futures
from typing import Any

from ..cluster.hosts import Spread
from ..errors import RankError, SetupError
from .messages import Joined
from .output import Console
from .pickling import for_ranks, is_users
from .placement import Placement, master_environ, world_environ
from .pool import Pool, forwarded
from .watchdog import Watchdog

RESULT_LIMIT = 2**30  # bytes that one request may bring into the kernel, over all ranks
STOPPED = "The ranks were stopped, so that no later collective pairs with an older one. Call `restart()`."
UNRECORDED = (
    "nbkit cannot read this torch's flight recorder for {backends}, so it cannot tell a stuck collective from a slow "
    "one. A cell that waits shows where each rank is, until you interrupt it. Call `restart()` after a cell in which "
    "only some ranks made a collective. docs/devices.md lists the releases of torch that have run."
)


class Group:
    def __init__(self, pool: Pool, placement: Placement, last_request: str | None = None) -> None:
        """`last_request` names a function that each rank runs, on a side thread, before a failure stops it."""
        self.pool, self.placement, self.size = pool, placement, placement.size
        self.owner: object = None  # kept alive with the ranks, and with it their Slurm job
        self.pids: list[int] = []
        self.last_answers: list[Any] = []
        self._last_request = last_request
        self._engines = pool.take({host: part.size for host, part in placement.parts.items()})
        self._store = f"{self._engines[0]}.store"  # the parent removes it with that engine
        self._finalizer = weakref.finalize(self, pool.release, self._engines)

    @property
    def running(self) -> bool:
        return self._finalizer.alive

    def join(self) -> None:
        """Form the process group. Until now the ranks have touched no GPU."""
        requests = self._on_cluster(self.placement) if isinstance(self.placement, Spread) else self._on_this_machine()
        joined: list[Joined] = self._exchange([for_ranks(request) for request in requests], RESULT_LIMIT, None)
        self.pids = [rank.pid for rank in joined]
        if joined[0].unrecorded and self.size > 1:
            warnings.warn(UNRECORDED.format(backends=" and ".join(joined[0].unrecorded)), stacklevel=2)

    def _on_this_machine(self) -> Iterator[tuple]:
        placement, master = self.placement, master_environ()
        shared = os.getcwd(), [*self.pool.overlay, *sys.path], str(self.pool.home / self._store), placement.backend
        for rank in range(self.size):
            yield "nbkit.runtime.rank.server:join", (placement.environ(rank) | master, *shared, placement.gpu(rank))

    def _on_cluster(self, spread: Spread) -> Iterator[tuple]:
        ours, parts = forwarded(), spread.parts
        where = spread.peer, ours.get("GLOO_SOCKET_IFNAME", ""), self._store
        store, master = self.call("nbkit.cluster.rendezvous:convene", *where, on=[0])[0]
        shared = spread.cluster.directory(), [entry for entry in sys.path if is_users(entry)], store, spread.backend
        for rank, (host, local) in enumerate(spread.seats):
            world = world_environ(rank, self.size, list(parts).index(host), len(parts))
            world |= {**master, "NBKIT_HOST": self.pool.names[host]}
            yield "nbkit.cluster.rendezvous:join", (parts[host], local, ours, world, *shared)

    def call(
        self,
        target: str,
        *args: Any,
        on: Sequence[int] | None = None,
        timeout: float | None = None,
        limit: float = RESULT_LIMIT,
    ) -> list[Any]:
        """Call `module:function` on the ranks in `on`. Unless they all end it in step, they are stopped."""
        on = range(self.size) if on is None else on
        try:
            payload = for_ranks((target, args))
        except Exception as error:
            raise SetupError(
                f"This cannot be sent to the ranks: {error}. Build that object on the ranks instead."
            ) from error
        # The others get an empty request, whose reply says how far their collectives have come.
        payloads = [payload if rank in on else for_ranks((None, ())) for rank in range(self.size)]
        values = self._exchange(payloads, limit / len(on), timeout)
        return [values[rank] for rank in on]

    def _exchange(self, payloads: list[bytes], limit: float, timeout: float | None) -> list[Any]:
        with Console(self.size) as console:
            watchdog = Watchdog(self.pool, self._engines, payloads, limit, console)
            try:
                self.pool.check()
                return watchdog.run(timeout)
            except BaseException as error:
                if not watchdog.in_step:
                    self._abandon()
                    if isinstance(error, RankError):
                        error.add(STOPPED)
                    else:
                        error.add_note(STOPPED)
                raise

    def _abandon(self) -> None:
        try:
            if self._last_request and self.pool.alive:
                transport = self.pool.transport
                alive = [engine for engine in self._engines if self.pool.exit_code(engine) is None]
                # A large model's answer takes time, which only ranks that answer at all are given.
                probes = [transport.ask_aside(engine, "nbkit.runtime.rank.collectives:probe") for engine in alive]
                asked = [transport.ask_aside(engine, self._last_request) for engine in alive]
                futures.wait(probes, timeout=1.5)
                futures.wait([last for probe, last in zip(probes, asked, strict=True) if probe.done()], timeout=20)
                self.last_answers = [transport.answer(future) for future in asked if future.done()]
        finally:
            self.stop()

    def stop(self, wait: bool = True) -> None:
        """Kill the ranks. With `wait`, return only once their memory is free."""
        if self._finalizer.alive:
            self._finalizer()
            if wait:
                self.pool.release(self._engines, wait=True)
