"""The processes behind a pool, started as `python -m nbkit.processes.parent`.

    guard ─┬─ ipyparallel controller
           └─ warm parent ── ranks and spares

All of them share the guard's session, which is how each is found again, whatever else has died.
"""

import contextlib
import faulthandler
import gc
import importlib
import logging
import os
import pkgutil
import shutil
import signal
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

HEARTBEAT_MS = 100  # an engine registers at its first beat, so this bounds how soon a fresh one is ready


def end_session(session: int, home: Path) -> None:
    """Kill every other process of a guard's session and remove its folder."""
    while True:  # again, because one of them may have forked meanwhile
        found = False
        for pid in psutil.pids():
            with contextlib.suppress(ProcessLookupError, PermissionError, psutil.Error):
                if pid != os.getpid() and os.getsid(pid) == session and psutil.Process(pid).status() != "zombie":
                    os.kill(pid, signal.SIGKILL)
                    found = True
        if not found:
            break
        time.sleep(0.01)
    shutil.rmtree(home, ignore_errors=True)


def _fork(body: Callable[[], object]) -> int:
    if pid := os.fork():
        return pid
    try:
        body()
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _controller(home: Path) -> None:
    from ipyparallel.controller.app import IPController

    logging.disable(logging.WARNING)  # the heart monitor ignores --log-level and reports each missed beat
    IPController.launch_instance(
        [
            f"--profile-dir={home}",
            "--ip=127.0.0.1",
            "--location=127.0.0.1",
            "--nodb",
            "--usethreads",
            "--IPController.enable_curve=True",
            "--IPController.broadcast_scheduler_depth=0",
            f"--HeartMonitor.period={HEARTBEAT_MS}",
            # Deaths come from waitpid. A rank that is only paused must stay registered.
            f"--HeartMonitor.max_heartmonitor_misses={3_600_000 // HEARTBEAT_MS}",
        ]
    )


def _load(preload: str) -> bool:
    """Do a rank's imports. Returns whether this process can still be forked."""
    gc.disable()
    from . import streams

    streams.install()  # first, so that the libraries' log handlers bind to these streams
    forkable = pkgutil.resolve_name(preload)()
    importlib.import_module("nbkit.processes.agent")
    gc.freeze()  # or a collection in a child touches, and so copies, every page
    gc.enable()
    return forkable


def _parent(home: Path, fd: int, preload: str, warm: bool) -> None:
    """Fork an engine for each order, and report each exit."""
    if warm and not _load(preload):  # CUDA does not survive a fork: start over, and let each rank do its own imports
        os.execv(sys.executable, [*sys.orig_argv, "cold"])
    orders = Connection(fd)

    def engine() -> None:
        orders.close()
        os.setpgid(0, 0)  # what a rank starts ends with it
        log = os.open(home / f"{ident}.out", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.dup2(log, 1)
        os.dup2(log, 2)
        faulthandler.enable(log, all_threads=False)
        if not warm:
            _load(preload)
        pkgutil.resolve_name("nbkit.processes.agent:start")(home, ident)

    children: dict[int, int] = {}
    orders.send(("ready", 0, 0))
    while True:
        if orders.poll(0.05):
            order, ident, number = orders.recv()
            if order == "fork":
                children[ident] = _fork(engine)
            elif ident in children:  # not reaped yet, so the pid is still its own
                os.kill(children[ident], number)
        for ident, pid in list(children.items()):
            if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)
                del children[ident]
                orders.send(("exit", ident, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))


def guard(home: Path, owner: int, fd: int, preload: str) -> None:
    """End the whole session as soon as the owner, the controller or the warm parent ends."""
    _fork(lambda: _parent(home, fd, preload, warm=True))
    os.close(fd)
    _fork(lambda: _controller(home))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        while os.getppid() == owner and not os.waitpid(-1, os.WNOHANG)[0]:
            time.sleep(0.2)
    finally:
        end_session(os.getpid(), home)


def main(home: str, owner: str, fd: str, preload: str, cold: str = "") -> None:
    if cold:
        _parent(Path(home), int(fd), preload, warm=False)
    else:
        guard(Path(home), int(owner), int(fd), preload)


if __name__ == "__main__":
    main(*sys.argv[1:])
