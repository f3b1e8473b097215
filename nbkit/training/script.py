"""Run a user's script on this rank, as `torchrun` would."""

import os
import sys
import tokenize
import traceback
from typing import Any
from unittest import mock

import torch.distributed as dist

from ..errors import SetupError
from ..runtime.rank.namespace import NAMESPACE, is_users
from ..table import rows

__tracebackhide__ = True
_destroy = dist.destroy_process_group


def _destroy_subgroup(group: Any = None) -> None:
    if group not in (None, dist.group.WORLD):
        _destroy(group)


def _forget_helpers(folder: str) -> None:
    """So that an edit to a module beside the script is picked up."""
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__") or ""
        if name != "__main__" and file.startswith(folder + os.sep) and file.endswith(".py") and is_users(file):
            del sys.modules[name]
    sys.dont_write_bytecode = True  # a .pyc hides an edit that keeps the size and comes within the second


def run(path: str, argv: list[str]) -> None:
    """The rank's namespace is its `__main__`, so the script's globals stay there for later cells."""
    path = os.path.abspath(os.path.expanduser(path))
    try:
        with tokenize.open(path) as file:
            code = compile(file.read(), path, "exec")
    except OSError as error:
        raise SetupError(f"The script {path} cannot be read: {error.strerror}.") from None
    sys.argv[:], NAMESPACE["__file__"] = [path, *argv], path
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    _forget_helpers(sys.path[0])
    # The world's group is there already, and has to outlive the script.
    joined = {"init_process_group": lambda *_, **__: None, "destroy_process_group": _destroy_subgroup}
    try:
        with mock.patch.multiple(dist, **joined), mock.patch.multiple(dist.distributed_c10d, **joined):  # type: ignore[call-overload]
            exec(code, NAMESPACE)
    except SystemExit as leaving:
        if leaving.code not in (None, 0):
            raise
    except BaseException as error:
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):  # outer frames' names win
            if is_users(frame.f_code.co_filename):
                found = {name: value for name, value in frame.f_locals.items() if name not in ("self", "engine")}
                NAMESPACE.update({name: value for name, value in found.items() if rows.is_readable(value)})
        raise
