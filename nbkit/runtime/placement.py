"""Decide where ranks run and what memory is there for them, without importing torch."""

import contextlib
import dataclasses
import functools
import importlib.util
import os
import re
import runpy
import socket
import subprocess
import sys
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from ..errors import SetupError, one_of

_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
NO_GPU = "torch sees no GPU"
KEPT_ON_CPU = '"auto" chose the CPU at launch, and a switch keeps that choice'
SHARED_GPUS = (
    "The ranks outnumber the GPUs, so they share them and use gloo, not NCCL. Ranks on one GPU have the same "
    "LOCAL_RANK, so accelerate may take several for the machine's main process."
)
_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


@dataclasses.dataclass(frozen=True)
class Placement:
    kind: str  # "cpu", "cuda" or "sim"
    size: int
    gpus: tuple[str, ...] = ()  # as CUDA_VISIBLE_DEVICES names them
    why: str = ""  # why "auto" chose the CPU
    cluster: Any = None  # see `cluster.Spread`

    @property
    def parts(self) -> dict[int, "Placement"]:
        """The ranks of each host that has any, by the host's index."""
        return {0: self}

    @property
    def hosts(self) -> list[int]:
        """Each rank's host."""
        return [index for index, part in self.parts.items() for _ in range(part.size)]

    def claimed(self, holder: object) -> "Placement":
        """This placement, on machines that are ready and that stay so for `holder`."""
        return self

    def scouts(self) -> "Placement":
        """One rank on the CPU of each host."""
        return Placement("cpu", 1)

    @property
    def backend(self) -> str:
        # NCCL refuses two ranks on one GPU.
        return "cpu:gloo,cuda:nccl" if self.kind == "cuda" and self.size <= len(self.gpus) else "gloo"

    def gpu(self, rank: int) -> int | None:
        """A rank's CUDA device index, counted within `gpus`."""
        return rank % len(self.gpus) if self.kind == "cuda" else None

    @property
    def shares_gpus(self) -> bool:
        return self.kind == "cuda" and self.backend == "gloo"

    def resized(self, size: int) -> "Placement":
        """Return the same devices for another number of ranks."""
        why = KEPT_ON_CPU if self.why and size != self.size else self.why
        return dataclasses.replace(self, size=size, why=why)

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
            "TORCH_DIST_USE_NCCL2": "0",  # torch 2.15's default back end, which has a flight recorder of its own
            "CUDA_VISIBLE_DEVICES": ",".join(self.gpus),
        }

    def parent_environ(self) -> dict[str, str]:
        """Return the variables for the imports. They name the GPUs: an import may start CUDA, which fixes the list."""
        return {**self._fixed(), "OMP_NUM_THREADS": "1"}  # a thread pool does not survive a fork

    def environ(self, rank: int, alone: bool = True) -> dict[str, str]:
        """This process's environment as it is now, plus what a launcher sets. `alone` means on no other machine."""
        gpu = self.gpu(rank)
        return {
            "OMP_NUM_THREADS": str(max(1, usable_cores() // self.size)),
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
            **os.environ,
            **self._fixed(),
            **(_LOOPBACK if alone else {}),
            "PATH": os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)]),  # ninja builds ops
            "LOCAL_RANK": str(rank if gpu is None else gpu),  # DeepSpeed and accelerate pass it to set_device
            **dict.fromkeys(("LOCAL_WORLD_SIZE", "LOCAL_SIZE"), str(self.size)),
            **world_environ(rank, self.size),
        }


def world_environ(rank: int, size: int, host: int = 0, hosts: int = 1) -> dict[str, str]:
    """A rank's place in the world, under torchrun's names and those of DeepSpeed's launcher."""
    return {
        **dict.fromkeys(("RANK", "ROLE_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), str(size)),
        **dict.fromkeys(("GROUP_RANK", "CROSS_RANK"), str(host)),
        **dict.fromkeys(("GROUP_WORLD_SIZE", "CROSS_SIZE"), str(hosts)),
        **dict.fromkeys(("TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"), "0"),
        "ROLE_NAME": "default",
        "TORCHELASTIC_USE_AGENT_STORE": "False",
    }


def listen(address: str) -> socket.socket:
    return socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)


def master_environ(address: str = "127.0.0.1") -> dict[str, str]:
    """What the ranks of one launch share. The port is left free, for a script that opens a store of its own."""
    with listen(address) as free:
        port = free.getsockname()[1]
    return {"MASTER_ADDR": address, "MASTER_PORT": str(port), "TORCHELASTIC_RUN_ID": str(uuid.uuid4())}


def _torch_build() -> dict[str, Any]:
    """Return the variables of `torch.version`, without importing torch."""
    spec = importlib.util.find_spec("torch")
    return runpy.run_path(str(Path(spec.origin).with_name("version.py"))) if spec and spec.origin else {}


def _run_with_torch(code: str, environ: dict[str, str]) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-P", "-c", f"import torch\n{code}"]
    return subprocess.run(command, env=os.environ | environ, capture_output=True, text=True, errors="replace")


@functools.cache
def _count_gpus(visible: str | None) -> int:
    if visible == "" or not _torch_build().get("cuda"):
        return 0
    counted = _run_with_torch("print(torch.cuda.device_count())", {})
    if counted.returncode:
        raise SetupError(f"torch cannot count the GPUs. Use device='cpu', or mend this:\n{counted.stderr[-2000:]}")
    return int(counted.stdout.split()[-1])


@functools.cache
def _compute_on(gpu_list: str, count: int) -> None:
    """Run a kernel on each of these GPUs and on no other. Only success is cached, since a GPU may be full for now."""
    code = f'for index in range({count}): float(torch.ones(1, device=f"cuda:{{index}}") + 1)'
    trial = _run_with_torch(code, {"CUDA_VISIBLE_DEVICES": gpu_list})
    if trial.returncode:
        errors = re.findall(r"^[\w.]*(?:Error|Exception): .*", trial.stderr, re.MULTILINE)
        raise SetupError(errors[-1][:400] if errors else f"the process ended with status {trial.returncode}")


@functools.cache
def largest_gpu() -> float:
    """The memory of this machine's largest GPU in bytes; infinite if the driver's tool does not say."""
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        return max(map(int, subprocess.check_output(query, timeout=30).split())) * 2**20
    except (OSError, ValueError, subprocess.SubprocessError):
        return float("inf")


def visible_gpus() -> tuple[str, ...]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = _count_gpus(visible)
    return tuple(name.strip() for name in visible.split(","))[:count] if visible else tuple(map(str, range(count)))


def preferred(device: Any) -> Any:
    return (os.environ.get("NBKIT_DEVICE", "").strip().lower() or device) if device == "auto" else device


def check(device: Any) -> str:
    """Refuse what names no device. Returns how the user wrote it."""
    wanted = preferred(device)
    written = f"{'device' if wanted is device else 'NBKIT_DEVICE'}={wanted!r}"
    picked = isinstance(wanted, list | tuple) and wanted and all(type(index) is int for index in wanted)
    if not picked and wanted not in ("auto", "cpu", "sim", "cuda"):
        raise SetupError(f"{written} is unknown; use 'auto', 'cpu', 'cuda' or a list of GPU indices.")
    return written


def choose(device: str | Sequence[int], size: int) -> Placement:
    """Resolve `launch`'s `device` on this machine. Says so if `"auto"` passes over GPUs."""
    check(device)
    if preferred(device) in ("cpu", "sim"):
        return place(device, size, ())
    gpus, is_rocm = visible_gpus(), bool(_torch_build().get("hip"))
    placement = place(device, size, gpus, "nbkit does not support ROCm builds of torch" if is_rocm else NO_GPU)
    if preferred(device) == "auto" and placement.kind == "cuda":
        try:  # the count ignores whether torch's build supports the driver and the GPU
            _compute_on(",".join(gpus[:size]), size)
        except SetupError as error:
            placement = Placement("cpu", size, why=f"torch cannot use the GPUs ({error})")
    if placement.why and placement.why != NO_GPU:
        print(f"The ranks run on the CPU: {placement.why}.")
    return placement


def place(device: str | Sequence[int], size: int, gpus: tuple[str, ...], why_none: str = NO_GPU) -> Placement:
    """Resolve `launch`'s `device`, given the visible GPUs."""
    written, device = check(device), preferred(device)
    if device == "auto":
        if len(gpus) >= size:
            return Placement("cuda", size, gpus)
        shortage = f'{size} ranks need {size} GPUs and {len(gpus)} can be seen; device="cuda" shares them'
        return Placement("cpu", size, why=shortage if gpus else why_none)
    if device in ("cpu", "sim"):
        return Placement(str(device), size)
    if not gpus:
        raise SetupError(f"{written}, but {why_none}. Check its build and CUDA_VISIBLE_DEVICES.")
    if isinstance(device, str):
        return Placement("cuda", size, gpus)
    if len(set(device)) < len(device) or not set(device) <= set(range(len(gpus))):
        raise SetupError(f"device={device!r} must name different GPUs out of {one_of(range(len(gpus)))}.")
    return Placement("cuda", size, tuple(gpus[index] for index in device))


def _cgroups_above(controller: str, cgroups: Path, membership: Path) -> Iterator[tuple[Path, bool]]:
    """The folder of this process's cgroup and of each ancestor, and whether it is of version 1."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, own = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            for group in (Path(own), *Path(own).parents):
                yield cgroups / controllers / group.relative_to("/"), bool(controllers)


def free_memory(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """Bytes of host memory that new processes can take, under the tightest cgroup limit above this one."""
    free = [psutil.virtual_memory().available]
    for folder, old in _cgroups_above("memory", cgroups, membership):
        limit, in_use = ("memory.limit_in_bytes", "total_rss") if old else ("memory.max", "anon")
        if (folder / limit).exists() and (size := (folder / limit).read_text().strip()).isdigit():
            stat = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
            free.append(int(size) - int(stat[in_use]))  # the page cache gives way
    return min(free)


def look(replaced: list[int], directory: str) -> tuple[int, bool]:
    """The memory that new ranks have here once the processes `replaced` are gone, and whether `directory` exists."""
    room = free_memory()
    for pid in replaced:
        with contextlib.suppress(psutil.Error):
            memory = psutil.Process(pid).memory_info()
            room += memory.rss - memory.shared
    return room, os.path.isdir(os.path.expanduser(directory))


def usable_cores(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """The whole cores that this process may keep busy, under its affinity and the tightest cgroup quota above it."""
    cores = [len(os.sched_getaffinity(0))]
    for folder, old in _cgroups_above("cpu", cgroups, membership):
        files = [folder / name for name in (("cpu.cfs_quota_us", "cpu.cfs_period_us") if old else ("cpu.max",))]
        if files[0].exists():
            quota, period = " ".join(file.read_text() for file in files).split()
            if quota.isdigit():  # no limit is -1 or "max"
                cores.append(int(quota) // int(period))
    return max(1, min(cores))
