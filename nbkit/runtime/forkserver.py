"""The processes behind a pool, started as `python -m nbkit.runtime.forkserver`.

    guard ─┬─ ipyparallel controller
           └─ warm parent ── ranks and spares

All of them share the guard's session, which is how each is found again, whatever else has died. On a
cluster's host there is no controller: `relay` has it.
"""

import contextlib
import faulthandler
import gc
import importlib
import logging
import multiprocessing
import os
import pkgutil
import shutil
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from .rank import streams

HEARTBEAT_MS = 100  # an engine registers at its first beat, so this bounds how soon a fresh one is ready


def start_guard(
    role: list[str], home: Path, environ: dict[str, str], overlay: list[str], log: Any
) -> tuple[subprocess.Popen, Connection]:
    """Run a module and its last arguments, as the leader of a new session. Returns it, and the pipe for its orders."""
    orders, theirs = multiprocessing.Pipe()
    path = [*overlay, str(Path(__file__).parents[2]), *filter(None, [environ.get("PYTHONPATH")])]
    with theirs:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", role[0], *map(str, [home, os.getpid(), theirs.fileno(), *role[1:]])],
            env={**environ, "PYTHONPATH": os.pathsep.join(path), "IPYTHONDIR": str(home)},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        ), orders


def exit_on_sigterm() -> None:
    """Once, so that a second signal does not cut the cleaning up short."""

    def leave(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        sys.exit()

    signal.signal(signal.SIGTERM, leave)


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


def fork(body: Callable[[], object]) -> int:
    if pid := os.fork():
        return pid
    try:
        body()
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def controller(home: Path, address: str = "127.0.0.1", period: int = HEARTBEAT_MS) -> None:
    """Engines connect at `address`; the kernel always on loopback."""
    from ipyparallel.controller.app import IPController

    logging.disable(logging.ERROR)  # whatever --log-level says, it reports each missed beat and each engine's welcome
    IPController.launch_instance(
        [
            f"--profile-dir={home}",
            "--IPController.client_ip=127.0.0.1",
            "--IPController.monitor_ip=127.0.0.1",
            f"--IPController.engine_ip={address}",
            "--location=127.0.0.1",
            "--nodb",
            "--usethreads",
            "--IPController.enable_curve=True",
            "--IPController.broadcast_scheduler_depth=0",
            f"--HeartMonitor.period={period}",
            # Deaths come from waitpid. A rank that is only paused must stay registered.
            f"--HeartMonitor.max_heartmonitor_misses={3_600_000 // period}",
        ]
    )


def _load(preload: str) -> bool:
    """Do a rank's imports. Returns whether this process can still be forked."""
    gc.disable()
    streams.install()  # first, so that the libraries' log handlers bind to these streams
    forkable = pkgutil.resolve_name(preload)()
    importlib.import_module("nbkit.runtime.rank.server")
    streams.stdout.native.flush()  # or every rank would print what the imports did
    gc.freeze()  # or a collection in a child touches, and so copies, every page
    gc.enable()
    return forkable


def _remains(home: Path, ident: int) -> str:
    """Remove an ended engine's files. Returns the last of its output."""
    output = ""
    with contextlib.suppress(OSError), open(home / f"{ident}.out", "rb+") as log:
        output = streams.read_native(log)
    for kind in ("out", "store"):
        (home / f"{ident}.{kind}").unlink(missing_ok=True)
    before, fatal, stack = output.partition("Fatal Python error")
    return "\n".join([*before.splitlines()[-15:], *(fatal + stack).splitlines()[:8]])[-3000:]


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
        pkgutil.resolve_name("nbkit.runtime.rank.server:start")(home, ident)

    children: dict[int, int] = {}
    orders.send(("ready", 0, warm))
    while True:
        if orders.poll(0.05):
            order, ident, number = orders.recv()
            if order == "fork":
                try:
                    children[ident] = fork(engine)
                except OSError as error:  # no memory or no process left; the ranks that run must outlast that
                    orders.send(("exit", ident, (1, f"The machine refuses a new process: {error}")))
            elif ident in children:  # not reaped yet, so the pid is still its own
                os.kill(children[ident], number)
        for ident, pid in list(children.items()):
            if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)
                del children[ident]
                code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                orders.send(("exit", ident, (code, _remains(home, ident))))


def guard(home: Path, owner: int, fd: int, preload: str, with_controller: bool) -> None:
    """End the whole session as soon as the owner, the controller or the warm parent ends."""
    fork(lambda: _parent(home, fd, preload, warm=True))
    os.close(fd)
    if with_controller:
        fork(lambda: controller(home))
    exit_on_sigterm()
    try:
        while os.getppid() == owner and not os.waitpid(-1, os.WNOHANG)[0]:
            time.sleep(0.2)
    finally:
        end_session(os.getpid(), home)


def main(home: str, owner: str, fd: str, where: str, preload: str, cold: str = "") -> None:
    if cold:
        _parent(Path(home), int(fd), preload, warm=False)
    else:
        guard(Path(home), int(owner), int(fd), preload, with_controller=where == "local")


if __name__ == "__main__":
    main(*sys.argv[1:])
