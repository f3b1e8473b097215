"""The kernel's handle to a controller, a warm parent on each host, and their spare engines."""

import atexit
import contextlib
import itertools
import os
import signal
import subprocess
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from ..errors import RankError
from .forkserver import end_session, start_guard
from .output import StatusLine

if TYPE_CHECKING:
    from ..cluster.hosts import Cluster
    from .transport import Transport

IDLE_SECONDS = 900.0  # after this long with no launch, spares end; so does the parent, if it has no ranks
REGISTER_SECONDS = 90
SPARES_AFTER = 0.15
# Libraries read these at import, so a change needs another parent.
_READ_AT_IMPORT = ("HF_", "TRANSFORMERS_", "DS_", "TORCH_", "PYTORCH_", "CUDA_", "PYTHON", "LD_", "XDG_CACHE", "HOME")
_FORWARDED = ("NCCL_", "GLOO_", "UCX_", "OMP_", "TORCH_", "PYTORCH_", "DS_")
_THE_HOSTS_OWN = ("CUDA_VISIBLE_DEVICES", "SLURM_", "PATH")
COLD = (
    "Importing the libraries starts CUDA here, and a process that has done so cannot be forked. Each rank therefore "
    "does its own imports, and every switch takes as long as a first launch."
)
_pools: dict[tuple, "Pool"] = {}  # those that new ranks come from
_every_pool: "weakref.WeakSet[Pool]" = weakref.WeakSet()
_pools_lock = threading.Lock()


def forwarded() -> dict[str, str]:
    """The variables that go to other machines: those that the notebook has set, and the libraries' settings."""
    at_start = psutil.Process().environ()
    chosen = [name for name, value in os.environ.items() if name.startswith(_FORWARDED) or value != at_start.get(name)]
    return {name: os.environ[name] for name in chosen if not name.startswith(_THE_HOSTS_OWN)}


def pool_for(preload: str, environ: dict[str, str], overlay: Sequence[str], cluster: "Cluster | None" = None) -> "Pool":
    """The running pool whose parents called `preload` with this environment and with `overlay` first on their path.

    On a cluster, `overlay` holds pins rather than their folders, since each host has its own cache.
    """
    merged = {**(forwarded() if cluster else os.environ), **environ}
    at_import = {k: v for k, v in merged.items() if k.startswith(_READ_AT_IMPORT)}
    key = (preload, cluster, *overlay, *sorted({**at_import, **environ}.items()))
    with _pools_lock:
        if key in _pools and _pools[key].lost_its_files():
            _pools[key].retire()
        if key not in _pools or _pools[key].retired or not _pools[key].renew():
            _pools[key] = Pool(preload, merged, list(overlay), cluster)
        return _pools[key]


@atexit.register
def close_pools() -> None:
    for pool in list(_every_pool):
        pool.close()


class Pool:
    def __init__(self, preload: str, environ: dict[str, str], overlay: list[str], cluster: "Cluster | None") -> None:
        self.overlay, self.cluster = overlay, cluster
        self.names = [host.name for host in cluster.hosts] if cluster else [""]
        self.home = Path(tempfile.mkdtemp(prefix="nbkit-"))  # mode 0700: it holds the controller's keys
        self._owner = os.getpid()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  # outlives the folder, to say why a parent died
        if cluster:
            role = ["nbkit.cluster.gateway"]
            self._guard, self._orders = start_guard(role, self.home, dict(os.environ), [], self._log)
            start = {"preload": preload, "pins": overlay, "environ": {**environ, "NBKIT_FORWARDED": " ".join(environ)}}
            self._orders.send({**cluster.plan(), "start": start})
        else:
            role = ["nbkit.runtime.forkserver", "local", preload]
            self._guard, self._orders = start_guard(role, self.home, environ, overlay, self._log)
        self._lock = threading.RLock()
        self._taking = threading.RLock()
        self._idents = itertools.count()
        self._ready = self._closed = self.retired = False
        self._warm = True
        self._spares: list[int] = []
        self._in_use: set[int] = set()
        self._running: set[int] = set()
        self._exits: dict[int, tuple[int, str]] = {}
        self._seen: dict[int, Any] = {}
        self._timer: threading.Timer | None = None
        self._transport: Transport | None = None
        self.last_words = ""
        _every_pool.add(self)
        if cluster:
            cluster.pools.add(self)
        self.renew()

    @property
    def transport(self) -> "Transport":
        assert self._transport, "take() connects"
        return self._transport

    @property
    def alive(self) -> bool:
        """Whether the parent and the controller still run. Also takes in the parent's reports."""
        with self._lock:
            try:
                while self._orders.poll():
                    report, ident, detail = self._orders.recv()
                    if report == "ready":
                        self._ready, self._warm = True, detail
                    elif report == "seen":
                        self._seen[ident] = detail
                    elif report == "exit":
                        self._running.discard(ident)
                        if ident in self._in_use or ident in self._spares:
                            self._exits[ident] = detail
                if self._guard.poll() is None:
                    return True
            except (EOFError, OSError):
                pass
            self.close()
            return False

    def check(self) -> None:
        if self.alive:
            return
        if self.cluster:
            raise RankError(f"{self.cluster.fate()} {self.last_words}".strip())
        raise RankError(
            "The warm parent that ranks are forked from, or their controller, has ended. "
            f"`restart()` or `launch()` starts a new one.\n{self.last_words}".strip()
        )

    def lost_its_files(self) -> bool:
        """Return whether the controller's connection file is gone, as after a clean-up of /tmp. New ranks need it."""
        return bool(self._transport) and not (self.home / "security" / "ipcontroller-engine.json").exists()

    def retire(self) -> None:
        """Start no more ranks from this pool. It closes once the ranks that it has now are gone."""
        with self._lock:
            self.retired = True
            self.release(list(self._spares))

    def exit_code(self, ident: int) -> int | None:
        return self._exits[ident][0] if ident in self._exits else None

    def last_output(self, ident: int) -> str:
        return self._exits[ident][1] if ident in self._exits else ""

    def on_host(self, ident: int) -> str:
        """` on gpu1`, or nothing for an engine on this machine."""
        return f" on {self.names[ident % len(self.names)]}" if self.cluster else ""

    def _new_ident(self, host: int) -> int:
        return next(self._idents) * len(self.names) + host  # so that an order names its host

    def look(self, replaced: dict[int, list[int]]) -> list[tuple[int, bool]]:
        """`devices.look` on each of these hosts of the cluster."""
        assert self.cluster
        self.connect()
        asked = [self._new_ident(host) for host in replaced]
        for ident, pids in zip(asked, replaced.values(), strict=True):
            self._order("look", ident, (pids, self.cluster.directory()))
        while not self._seen.keys() >= set(asked):
            time.sleep(0.002)
            self.check()
        return [self._seen.pop(ident) for ident in asked]

    def send_signal(self, ident: int, number: int) -> None:
        self._order("signal", ident, number)

    def _order(self, *order: object) -> None:
        with self._lock, contextlib.suppress(OSError):  # `alive` reports a dead parent
            self._orders.send(order)

    def _spares_on(self, host: int) -> list[int]:
        return [ident for ident in self._spares if ident % len(self.names) == host]

    def keep_spares(self, count: int) -> None:
        """On each host."""
        with self._lock:
            for host in range(0 if self.retired else len(self.names)):
                for _ in range(count - len(self._spares_on(host))):
                    self._spares.append(ident := self._new_ident(host))
                    self._running.add(ident)
                    self._order("fork", ident, 0)

    def keep_spares_soon(self, count: int) -> None:
        """After a pause, so that they do not compete for cores with what follows a launch."""
        timer = threading.Timer(SPARES_AFTER, self.keep_spares, [count])
        timer.daemon = True
        timer.start()

    def take(self, counts: dict[int, int]) -> list[int]:
        """The ids of fresh, registered engines: for each host in turn, as many as `counts` says."""
        with self._busy():
            self.connect()
            deadline, lost = time.monotonic() + REGISTER_SECONDS, 0
            while True:
                self.check()
                with self._lock:
                    if self.retired:
                        raise RankError("No new rank could start a moment ago. Try again.")
                    self.keep_spares(max(counts.values()))
                    wanted = [ident for host, count in counts.items() for ident in self._spares_on(host)[:count]]
                    if dead := [ident for ident in wanted if ident not in self._running]:
                        if (lost := lost + len(dead)) > 3 * len(wanted):
                            where, output = self.on_host(dead[0]), self.last_output(dead[0])
                            self.retire()
                            raise RankError(f"New ranks keep dying as they start{where}:\n{output}")
                        self.release(dead)
                    elif self.transport.registered(wanted):
                        self._spares = [ident for ident in self._spares if ident not in wanted]
                        self._in_use.update(wanted)
                        return wanted
                if time.monotonic() > deadline:
                    self.retire()
                    raise RankError(f"New ranks did not reach the controller in {REGISTER_SECONDS} s. Try again.")
                time.sleep(0.003)

    def connect(self) -> None:
        """Return once the parent has done its imports and the controller answers."""
        with self._busy(), StatusLine() as status:
            from .transport import Transport  # imported while the parent does its own imports

            while not self._ready:
                self.check()
                status.show("Importing torch and DeepSpeed, once for these releases…")
                time.sleep(0.02)
            if not self._warm and not self._transport:
                status.show("")
                print(COLD)
            while not self._transport:
                self.check()
                self._transport = Transport.connect(self.home)

    def release(self, idents: list[int], wait: bool = False) -> None:
        """Kill engines. With `wait`, return only when they are gone, and their GPU memory with them."""
        if os.getpid() != self._owner:
            return
        with self._lock:
            for ident in idents:
                self.send_signal(ident, signal.SIGKILL)
                self._in_use.discard(ident)
                self._exits.pop(ident, None)
                if self._transport and not self._closed:
                    self._transport.forget(ident)
            self._spares = [ident for ident in self._spares if ident not in idents]
            if self.retired and not self._in_use:
                self.close()
        deadline = time.monotonic() + 60  # a process stuck in a driver cannot be killed
        while wait and self.alive and self._running.intersection(idents) and time.monotonic() < deadline:
            time.sleep(0.005)

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        """Time spent waiting for the pool is not idle time, however slow the imports are."""
        with self._taking:
            try:
                yield
            finally:
                self.renew()

    def renew(self) -> bool:
        """Count the idle time from now. Returns whether the pool is still alive."""
        with self._lock:
            if not self.alive:
                return False
            if self._timer:
                self._timer.cancel()
            self._timer = threading.Timer(IDLE_SECONDS, self._expire)
            self._timer.daemon = True
            self._timer.start()
            return True

    def _expire(self) -> None:
        with self._taking, self._lock:
            if threading.current_thread() is not self._timer:  # renewed while this one waited for the locks
                return
            if self._in_use:
                self.release(list(self._spares))
                self.renew()
            else:
                self.close()

    def close(self) -> None:
        with self._lock:
            if self._closed or os.getpid() != self._owner:
                return
            self._closed = True
            if self._timer:
                self._timer.cancel()
            if self.cluster:  # the relay first lets the hosts clean up
                self._guard.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._guard.wait(10)
            end_session(self._guard.pid, self.home)
            self._guard.wait()
            self._orders.close()
            if self._transport:
                self._transport.close()
            with self._log:
                self._log.seek(0)
                self.last_words = "\n".join(self._log.read().decode(errors="replace").splitlines()[-15:])
