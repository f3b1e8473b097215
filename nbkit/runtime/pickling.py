"""How functions travel to a rank, and how values come back."""

import dis
import io
import linecache
import marshal
import site
import sys
import sysconfig
import types
from pathlib import Path
from typing import Any

import cloudpickle

RANK_NAMES = frozenset({"rank", "world_size", "device", "torch", "dist", "deepspeed", "model", "batch", "engine"})
MAIN = types.ModuleType("__main__")  # on a rank, the module that its cells run in
NAMESPACE = MAIN.__dict__
_LIBRARIES = (
    *site.getsitepackages(),
    sysconfig.get_path("stdlib"),
    f"{Path(__file__).parents[1]}/",
    "<frozen",
    "<string>",
)
_PINNED = f"/releases/{sys.implementation.cache_tag}/"  # in the path of every pinned release


def is_users(filename: str) -> bool:
    """Whether code from this file is the user's own, rather than Python's, a library's or ours."""
    return not filename.startswith(_LIBRARIES) and "site-packages" not in filename and _PINNED not in filename


def remember_source(filename: str, lines: list[str]) -> None:
    """Let tracebacks quote code that has no file."""
    linecache.cache[filename] = (0, None, lines, filename)


class Scope(dict):
    """A notebook function's globals: the notebook's values that it names, then the rank's own variables."""

    def __missing__(self, name: str) -> Any:
        return NAMESPACE[name]


def _arrive(make: Any, code: types.CodeType, scope: Scope | None, rest: tuple, lines: list[str], first: dict) -> Any:
    if lines:
        remember_source(code.co_filename, lines)
    for name, value in first.items():
        NAMESPACE.setdefault(name, value)
    return make(code, NAMESPACE if scope is None else scope, *rest)


class _ToRanks(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, types.CodeType):  # cloudpickle would drop the file's name, which tracebacks need
            return marshal.loads, (marshal.dumps(obj),)
        if not isinstance(obj, types.FunctionType) or not is_users(obj.__globals__.get("__file__") or ""):
            return super().reducer_override(obj)
        self.globals_ref.setdefault(id(obj.__globals__), Scope())
        if (reduced := super().reducer_override(obj)) is NotImplemented:  # importable, so it goes by name
            return reduced
        make, (code, scope, *rest), (attributes, slots), *tail = reduced
        sent = slots["__globals__"] = {k: v for k, v in slots["__globals__"].items() if k not in RANK_NAMES}
        # `global x` has to last, so such a function runs in the rank's namespace; the notebook's x only starts it off.
        stored = {i.argval for i in dis.get_instructions(code) if i.opname == "STORE_GLOBAL"}
        first = {name: sent.pop(name) for name in stored & sent.keys()}
        lines = [] if Path(code.co_filename).exists() else linecache.getlines(code.co_filename)
        return _arrive, (make, code, None if stored else scope, rest, lines, first), (attributes, slots), *tail


class _ToKernel(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        torch = sys.modules["torch"]
        if isinstance(obj, torch.nn.Parameter):  # without the closures that DeepSpeed hangs on it
            return torch.nn.Parameter, (obj.detach(), obj.requires_grad)
        if isinstance(obj, torch.Tensor) and obj.layout == torch.strided and not obj.is_meta:
            # On the CPU, so that the kernel needs no CUDA; and a copy, or a view takes its whole buffer along.
            return obj.detach().to("cpu", copy=True).__reduce_ex__(self.proto)
        return super().reducer_override(obj)


class _Bounded(io.BytesIO):
    def __init__(self, limit: float) -> None:
        super().__init__()
        self.limit = limit

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self.limit:
            raise OverflowError(f"it is over this rank's limit of {self.limit / 2**20:,.0f} MiB")
        return super().write(data)


def for_ranks(value: Any) -> bytes:
    _ToRanks(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


def for_kernel(value: Any, limit: float) -> bytes:
    _ToKernel(buffer := _Bounded(limit)).dump(value)
    return buffer.getvalue()
