"""The kernel's handle to a warm parent, its controller and its spare engines."""

import atexit
import contextlib
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import RankError
from .console import StatusLine
from .parent import end_session
from .streams import read_native

if TYPE_CHECKING:
    from .transport import Transport

IDLE_SECONDS = 900.0  # after this long with no launch, spares end; so does the parent, if it has no ranks
REGISTER_SECONDS = 90
SPARES_AFTER = 0.15
# Libraries read these at import, so a change needs another parent.
_READ_AT_IMPORT = ("HF_", "TRANSFORMERS_", "DS_", "TORCH_", "PYTORCH_", "PYTHON", "LD_", "XDG_CACHE_HOME", "HOME")
_pools: dict[tuple, "Pool"] = {}
_pools_lock = threading.Lock()


def pool_for(preload: str, environ: dict[str, str], overlay: list[str]) -> "Pool":
    """The running pool whose parent called `preload` with this environment and with `overlay` first on its path."""
    merged = {**os.environ, **environ}
    at_import = {k: v for k, v in merged.items() if k.startswith(_READ_AT_IMPORT)}
    key = (preload, *overlay, *sorted({**at_import, **environ}.items()))
    with _pools_lock:
        if key not in _pools or not _pools[key].alive:
            _pools[key] = Pool(preload, merged, overlay)
        return _pools[key]


@atexit.register
def close_pools() -> None:
    for pool in list(_pools.values()):
        pool.close()


class Pool:
    def __init__(self, preload: str, environ: dict[str, str], overlay: list[str]) -> None:
        self.overlay = overlay
        self.home = Path(tempfile.mkdtemp(prefix="nbkit-"))  # mode 0700: it holds the controller's keys
        self._owner = os.getpid()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  # outlives the folder, to say why a parent died
        self._orders, theirs = multiprocessing.Pipe()
        path = [*overlay, str(Path(__file__).parents[2]), *filter(None, [environ.get("PYTHONPATH")])]
        arguments = [self.home, self._owner, theirs.fileno(), preload]
        with theirs:
            self._guard = subprocess.Popen(
                [sys.executable, "-P", "-m", "nbkit.processes.parent", *map(str, arguments)],
                env={**environ, "PYTHONPATH": os.pathsep.join(path), "IPYTHONDIR": str(self.home)},
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._lock = threading.RLock()
        self._taking = threading.Lock()
        self._idents = itertools.count()
        self._ready = self._closed = False
        self._spares: list[int] = []
        self._in_use: set[int] = set()
        self._running: set[int] = set()
        self._exits: dict[int, int] = {}
        self._timer: threading.Timer | None = None
        self._transport: Transport | None = None
        self.last_words = ""
        self._expire_later()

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
                    report, ident, code = self._orders.recv()
                    self._ready |= report == "ready"
                    if report == "exit":
                        self._running.discard(ident)
                        if ident in self._in_use:
                            self._exits[ident] = code
                if self._guard.poll() is None:
                    return True
            except (EOFError, OSError):
                pass
            self.close()
            return False

    def check(self) -> None:
        if not self.alive:
            raise RankError(
                "The warm parent that ranks are forked from, or their controller, has ended. "
                f"`restart()` or `launch()` starts a new one.\n{self.last_words}".strip()
            )

    def exit_code(self, ident: int) -> int | None:
        return self._exits.get(ident)

    def send_signal(self, ident: int, number: int) -> None:
        self._order("signal", ident, number)

    def _order(self, *order: object) -> None:
        with self._lock, contextlib.suppress(OSError):  # `alive` reports a dead parent
            self._orders.send(order)

    def keep_spares(self, count: int) -> None:
        with self._lock:
            while len(self._spares) < count:
                self._spares.append(ident := next(self._idents))
                self._running.add(ident)
                self._order("fork", ident, 0)

    def keep_spares_soon(self, count: int) -> None:
        """After a pause, so that they do not compete for cores with what follows a launch."""
        timer = threading.Timer(SPARES_AFTER, self.keep_spares, [count])
        timer.daemon = True
        timer.start()

    def take(self, count: int) -> list[int]:
        """The ids of `count` fresh, registered engines."""
        self.connect()
        with self._taking:
            deadline, lost = time.monotonic() + REGISTER_SECONDS, 0
            while True:
                self.check()
                with self._lock:
                    self.keep_spares(count)
                    wanted = self._spares[:count]
                    if dead := [ident for ident in wanted if ident not in self._running]:
                        if (lost := lost + len(dead)) > 3 * count:
                            raise RankError(f"New ranks keep dying as they start:\n{self.last_output(dead[0])}")
                        self.release(dead)
                    elif self.transport.registered(wanted):
                        del self._spares[:count]
                        self._in_use.update(wanted)
                        self._expire_later()
                        return wanted
                if time.monotonic() > deadline:
                    self.close()
                    raise RankError(f"New ranks did not reach the controller in {REGISTER_SECONDS} s. Try again.")
                time.sleep(0.003)

    def connect(self) -> None:
        """Return once the parent has done its imports and the controller answers."""
        from .transport import Transport  # imported while the parent does its own imports

        with self._taking, StatusLine() as status:
            while not self._ready:
                self.check()
                status.show("Importing torch and DeepSpeed, once for these releases…")
                time.sleep(0.02)
            while not self._transport:
                self.check()
                self._transport = Transport.connect(self.home)

    def last_output(self, ident: int) -> str:
        with contextlib.suppress(OSError):
            before, fatal, stack = read_native(self.home / f"{ident}.out").partition("Fatal Python error")
            return "\n".join([*before.splitlines()[-15:], *(fatal + stack).splitlines()[:8]])
        return ""

    def release(self, idents: list[int], wait: bool = False) -> None:
        """Kill engines. With `wait`, return only when they are gone, and their GPU memory with them."""
        if os.getpid() != self._owner:
            return
        with self._lock:
            for ident in idents:
                self.send_signal(ident, signal.SIGKILL)
                self._in_use.discard(ident)
                self._exits.pop(ident, None)
                (self.home / f"{ident}.out").unlink(missing_ok=True)
                if self._transport and not self._closed:
                    self._transport.forget(ident)
            self._spares = [ident for ident in self._spares if ident not in idents]
        deadline = time.monotonic() + 60  # a process stuck in a driver cannot be killed
        while wait and self.alive and self._running.intersection(idents) and time.monotonic() < deadline:
            time.sleep(0.005)

    def _expire_later(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = threading.Timer(IDLE_SECONDS, self._expire)
        self._timer.daemon = True
        self._timer.start()

    def _expire(self) -> None:
        with self._taking, self._lock:
            if self._in_use:
                self.release(list(self._spares))
                self._expire_later()
            else:
                self.close()

    def close(self) -> None:
        with self._lock:
            if self._closed or os.getpid() != self._owner:
                return
            self._closed = True
            if self._timer:
                self._timer.cancel()
            end_session(self._guard.pid, self.home)
            self._guard.wait()
            self._orders.close()
            if self._transport:
                self._transport.close()
            with self._log:
                self._log.seek(0)
                self.last_words = "\n".join(self._log.read().decode(errors="replace").splitlines()[-15:])
