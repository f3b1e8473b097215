"""Decide where ranks run and what memory is there for them, without importing torch."""

import dataclasses
import functools
import importlib.util
import os
import runpy
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import psutil

from ..errors import SetupError, one_of

_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}


@dataclasses.dataclass(frozen=True)
class Placement:
    kind: str  # "cpu", "cuda" or "sim"
    size: int
    gpus: tuple[str, ...] = ()  # as CUDA_VISIBLE_DEVICES names them
    why: str = ""  # if "auto" chose the CPU

    @property
    def backend(self) -> str:
        # NCCL refuses two ranks on one GPU.
        return "cpu:gloo,cuda:nccl" if self.kind == "cuda" and self.size <= len(self.gpus) else "gloo"

    def gpu(self, rank: int) -> int | None:
        """A rank's CUDA device index, counted within `gpus`."""
        return rank % len(self.gpus) if self.kind == "cuda" else None

    def resized(self, size: int) -> "Placement":
        return dataclasses.replace(self, size=size)

    def describe(self, rank: int) -> str:
        if (gpu := self.gpu(rank)) is not None:
            return f"cuda:{gpu}" + (f" (GPU {self.gpus[gpu]})" if self.gpus[gpu] != str(gpu) else "")
        return "sim:0 (simulated, in host memory)" if self.kind == "sim" else "cpu"

    def _fixed(self) -> dict[str, str]:
        return {
            "DS_ACCELERATOR": "cuda" if self.kind == "cuda" else "cpu",
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # counting GPUs then leaves CUDA uninitialised
            "TORCH_FR_BUFFER_SIZE": "128",
            "TORCH_NCCL_ENABLE_MONITORING": "0",
            **({} if self.kind == "cuda" else {"CUDA_VISIBLE_DEVICES": ""}),
        }

    def parent_environ(self) -> dict[str, str]:
        return {**self._fixed(), "OMP_NUM_THREADS": "1"}  # a thread pool does not survive a fork

    def environ(self, rank: int) -> dict[str, str]:
        """The kernel's environment as it is now, plus what a launcher sets."""
        gpu, threads = self.gpu(rank), max(1, len(os.sched_getaffinity(0)) // self.size)
        return {
            "OMP_NUM_THREADS": str(threads),
            **os.environ,
            **self._fixed(),
            **_LOOPBACK,
            "PATH": os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)]),  # ninja builds ops
            **({"CUDA_VISIBLE_DEVICES": ",".join(self.gpus)} if self.gpus else {}),
            "RANK": str(rank),
            "LOCAL_RANK": str(rank if gpu is None else gpu),  # DeepSpeed and accelerate pass it to set_device
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE"), str(self.size)),
        }


@functools.cache
def _count_gpus(visible: str | None) -> int:
    spec = importlib.util.find_spec("torch")
    if visible == "" or not (spec and spec.origin):
        return 0
    if not runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"]:
        return 0
    ask = [sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())"]
    return int(subprocess.run(ask, capture_output=True, text=True, check=True).stdout.split()[-1])


def visible_gpus() -> tuple[str, ...]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = _count_gpus(visible)
    return tuple(name.strip() for name in visible.split(","))[:count] if visible else tuple(map(str, range(count)))


def choose(device: str | Sequence[int], size: int) -> Placement:
    wanted = os.environ.get("NBKIT_DEVICE", "").strip().lower() if device == "auto" else device
    gpus = () if wanted in ("cpu", "sim") else visible_gpus()
    placement = place(device, size, gpus)
    if placement.why and gpus:
        print(f"The ranks run on the CPU: {placement.why}.")
    return placement


def place(device: str | Sequence[int], size: int, gpus: tuple[str, ...]) -> Placement:
    """Resolve `launch`'s `device`, given the visible GPUs."""
    origin = "device"
    if device == "auto" and os.environ.get("NBKIT_DEVICE"):
        origin, device = "NBKIT_DEVICE", os.environ["NBKIT_DEVICE"].strip().lower()
    if device == "auto":
        if len(gpus) >= size:
            return Placement("cuda", size, gpus)
        shortage = f'{size} ranks need {size} GPUs and {len(gpus)} can be seen; device="cuda" shares them'
        return Placement("cpu", size, why=shortage if gpus else "torch sees no GPU")
    if device in ("cpu", "sim"):
        return Placement(str(device), size)
    picked = isinstance(device, list | tuple) and device and all(type(index) is int for index in device)
    if device != "cuda" and not picked:
        raise SetupError(f"{origin}={device!r} is unknown; use 'auto', 'cpu', 'cuda' or a list of GPU indices.")
    if not gpus:
        raise SetupError(f"{origin}={device!r}, but torch sees no GPU. Check its build and CUDA_VISIBLE_DEVICES.")
    if isinstance(device, str):
        return Placement("cuda", size, gpus)
    if len(set(device)) < len(device) or not set(device) <= set(range(len(gpus))):
        raise SetupError(f"device={device!r} must name different GPUs out of {one_of(range(len(gpus)))}.")
    return Placement("cuda", size, tuple(gpus[index] for index in device))


def free_memory(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """Bytes of host memory that new processes can take, under the tightest cgroup limit above this one."""
    free = [psutil.virtual_memory().available]
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, own = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        limit, in_use = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
        for group in (Path(own), *Path(own).parents):
            folder = cgroups / controllers / group.relative_to("/")
            if (folder / limit).exists() and (size := (folder / limit).read_text().strip()).isdigit():
                stat = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                free.append(int(size) - int(stat[in_use]))  # the page cache gives way
    return min(free)
