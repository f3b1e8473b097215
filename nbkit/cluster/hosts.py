"""The kernel's view of other machines: reach them, check them, and spread ranks over them."""

import dataclasses
import ipaddress
import itertools
import os
import shlex
import shutil
import subprocess
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Iterable
from concurrent import futures
from typing import TYPE_CHECKING, Any

from ..errors import SetupError
from ..runtime import placement
from ..runtime.output import StatusLine
from ..runtime.placement import Placement
from . import node_agent, slurm
from .spec import SSH, Slurm, as_cluster

if TYPE_CHECKING:
    from ..runtime.pool import Pool

PROBE_SECONDS = 180  # counting GPUs imports torch, perhaps from a slow shared disk
# A shared connection that the user has opened is used; but no other session may come to depend on ours.
_SSH = ("ssh", "-T", "-oBatchMode=yes", "-oConnectTimeout=10", "-oRemoteCommand=none", "-oControlMaster=no")
_clusters: "weakref.WeakValueDictionary[str, Cluster]" = weakref.WeakValueDictionary()


@dataclasses.dataclass(frozen=True)
class Host:
    name: str
    slots: int  # 0 sets no limit
    gpus: tuple[str, ...]
    cpus: int  # that Slurm has given the job there; else 1
    address: str  # at which the kernel's machine reached it
    caller: str  # the kernel's machine, as seen from there


def _outward(addresses: Iterable[str]) -> str:
    """The first address that another machine could reach. Without one, all hosts are this machine."""
    return next((address for address in addresses if not ipaddress.ip_address(address).is_loopback), "127.0.0.1")


class Cluster:
    """Launches that name the same machines share one of these, and with it the job and the warm parents."""

    def __init__(self, spec: SSH | Slurm) -> None:
        self.spec = spec
        self.hosts: list[Host] = []
        self.job: slurm.Job | None = None
        self.pools: weakref.WeakSet[Pool] = weakref.WeakSet()
        self._holders: set[object] = set()
        self._lock = threading.RLock()

    def hold(self, holder: object, size: int) -> None:
        """Have the hosts ready, and keep the job until every holder has let go."""
        with self._lock:
            self._holders.add(holder)
            if isinstance(self.spec, SSH) and 0 < (slots := sum(self.spec.slots.values())) < size:
                raise SetupError(f"world_size={size} is more than the hostfile's {slots} slots.")
            if any(pool.alive for pool in list(self.pools)):
                return
            if isinstance(self.spec, Slurm):
                self.job = self.job if self.job and self.job.id else slurm.Job(self.spec.options, size)
                self.hosts = self._probe(dict.fromkeys(self.job.nodes(), 0))
            elif shutil.which("ssh"):
                self.hosts = self._probe(self.spec.slots)
            else:
                raise SetupError("ssh is not on the PATH. Install OpenSSH's client.")

    def release(self, holder: object) -> None:
        with self._lock:
            self._holders.discard(holder)
            if not self._holders and self.job and self.job.own:
                for pool in list(self.pools):
                    pool.close()
                self.job.cancel()

    def _command(self, name: str, task: str) -> list[str]:
        python, arguments = self.spec.python or sys.executable, ["-P", "-m", node_agent.__name__, task]
        if self.job:
            return [*self.job.step(name), os.path.expanduser(python), *arguments]
        # The host's shell reads this line. It starts in the home folder, which is all that a quoted ~ could not say.
        return [*_SSH, "--", name, shlex.join(["./" + python[2:] if python[:2] == "~/" else python, *arguments])]

    def _environ(self) -> dict[str, str]:
        return slurm.environ() if self.job else dict(os.environ)

    def _probe(self, slots: dict[str, int]) -> list[Host]:
        pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        asked = {
            name: subprocess.Popen(self._command(name, "probe"), env=self._environ(), start_new_session=True, **pipes)
            for name in slots
        }
        deadline = time.monotonic() + PROBE_SECONDS
        with futures.ThreadPoolExecutor(len(asked)) as threads, StatusLine() as status:
            try:
                answers = {name: threads.submit(process.communicate) for name, process in asked.items()}
                while late := [name for name, answer in answers.items() if not answer.done()]:
                    if time.monotonic() > deadline:
                        raise SetupError(f"{', '.join(late)} did not answer in {PROBE_SECONDS} s.")
                    status.show(f"Waiting for {', '.join(late)[:100]}…")
                    time.sleep(0.02)
            finally:
                for process in asked.values():
                    process.terminate()
        ours = node_agent.versions()
        return [self._checked(name, slots[name], answers[name].result()[0], ours) for name in slots]

    def _checked(self, name: str, slots: int, output: bytes, ours: dict[str, str]) -> Host:
        python, kind = self.spec.python or sys.executable, type(self.spec).__name__
        way_out = f"Install the kernel's releases there, or name another Python: nbkit.{kind}(..., python=...)."
        lines = output.splitlines()
        if not (found := next(filter(None, map(node_agent.decode, lines)), None)):
            said = b"\n".join(lines[-8:]).decode(errors="replace")
            if os.path.basename(python) in said or "Traceback" in said:
                raise SetupError(f"{name} cannot run nbkit with {python}. {way_out}\n{said}")
            how = f"in Slurm job {self.job.id}" if self.job else f"over SSH. `ssh {name}` has to work without a prompt"
            raise SetupError(f"{name} cannot be reached {how}.\n{said}")
        theirs, gpus, *rest = found
        if differing := [
            f"{key} {theirs.get(key)} there, {ours[key]} here" for key in ours if theirs.get(key) != ours[key]
        ]:
            raise SetupError(f"{python} on {name} differs from the kernel's: {'; '.join(differing)}. {way_out}")
        if self.job and 0 < len(gpus) < (allocated := self.job.gpus.get(name, 0)):
            warnings.warn(
                f"Slurm job {self.job.id} has {allocated} GPUs on {name}, but its step there sees {len(gpus)}. Slurm "
                "before 26.05 may give too few to a step beside another. Start Jupyter outside of srun.",
                stacklevel=2,
            )
        return Host(name, slots, tuple(gpus), *rest)

    def plan(self) -> dict[str, Any]:
        """How a relay reaches the hosts, and they the controller: through SSH itself, or as srun's steps reach srun."""
        return {
            "commands": {each.name: self._command(each.name, "serve") for each in self.hosts},
            "environ": self._environ(),
            "address": _outward(each.caller for each in self.hosts) if self.job else None,
            "own_job": self.job.id if self.job and self.job.own else None,
        }

    def fate(self) -> str:
        return self.job.fate() if self.job and self.job.id else ""

    def directory(self) -> str:
        return self.spec.directory or os.getcwd()


@dataclasses.dataclass(frozen=True)
class Spread(Placement):
    """Ranks on a cluster, in blocks, host after host. `claimed` decides how many go where."""

    cluster: Cluster = dataclasses.field(kw_only=True)
    device: Any = "cpu"
    shares: tuple[tuple[int, Placement], ...] = ()
    names: tuple[str, ...] = ()  # the cluster's hosts then; a later job may have others

    @property
    def parts(self) -> dict[int, Placement]:
        return dict(self.shares)

    @property
    def backend(self) -> str:
        return max((part.backend for part in self.parts.values()), key="gloo".__eq__)

    @property
    def seats(self) -> list[tuple[int, int]]:
        """Each rank's host, and its number there."""
        return [(index, local) for index, part in self.shares for local in range(part.size)]

    @property
    def peer(self) -> str | None:
        """An address whose route shows rank 0 which of its own the other hosts can reach. None with only one host."""
        first, *others = (self.cluster.hosts[index].address for index in self.parts)
        return _outward([*others, first]) if others else None

    def describe(self, rank: int) -> str:
        index, local = self.seats[rank]
        return f"{self.names[index]} {self.parts[index].describe(local)}"

    def parent_environ(self) -> dict[str, str]:
        """Return the variables that all hosts share. Each host turns NBKIT_GPUS into its own names for those GPUs."""
        environ = super().parent_environ()
        if self.kind == "cuda":
            del environ["CUDA_VISIBLE_DEVICES"]
            environ["NBKIT_GPUS"] = "" if isinstance(self.device, str) else ",".join(map(str, self.device))
        return environ

    def scouts(self) -> "Spread":
        shares = tuple((index, Placement("cpu", 1)) for index in self.parts)
        return Spread("cpu", len(shares), cluster=self.cluster, shares=shares)

    def claimed(self, holder: object) -> "Spread":
        self.cluster.hold(holder, self.size)
        shares, why = self._deal(self.device), self.why
        if short := [(index, part.why) for index, part in shares if part.why]:
            shares, why = self._deal("cpu"), f"on {self.cluster.hosts[short[0][0]].name}, {short[0][1]}"
            if any(each.gpus for each in self.cluster.hosts):
                print(f"The ranks run on the CPU: {why}.")
        kind = shares[0][1].kind
        device = kind if isinstance(self.device, str) else self.device  # "auto" is decided once
        names = tuple(each.name for each in self.cluster.hosts)
        return dataclasses.replace(self, kind=kind, why=why, device=device, shares=shares, names=names)

    def _deal(self, device: Any) -> tuple[tuple[int, Placement], ...]:
        """Fill the slots in order; without slots, go by the hosts' GPUs, or else their CPUs."""
        hosts, shares = self.cluster.hosts, []
        by_gpus = placement.preferred(device) in ("auto", "cuda") and any(each.gpus for each in hosts)
        totals = list(itertools.accumulate(each.slots or (len(each.gpus) if by_gpus else each.cpus) for each in hosts))
        ends = [min(total, self.size) if hosts[0].slots else -(-total * self.size // totals[-1]) for total in totals]
        for index, (start, end) in enumerate(itertools.pairwise([0, *ends])):
            try:
                shares += [(index, placement.place(device, end - start, hosts[index].gpus))] if end > start else []
            except SetupError as error:
                raise SetupError(f"On {hosts[index].name}: {error}") from None
        return tuple(shares)


def choose(device: Any, size: int, cluster: Any) -> Placement:
    """Where `launch`'s arguments put the ranks. No host is contacted yet."""
    if cluster is None:
        return placement.choose(device, size)
    placement.check(device)
    spec = as_cluster(cluster)
    shared = _clusters.setdefault(repr((spec, vars(spec))), Cluster(spec))
    return Spread("", size, cluster=shared, device=device)
