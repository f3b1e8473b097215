"""What the kernel knows of a model without loading it."""

from dataclasses import dataclass

from ..config.setup import Setup, offload_device

RANK_OVERHEAD = 120 * 2**20  # memory that a forked rank does not share with its parent


@dataclass(frozen=True)
class Facts:
    numel: int
    trainable: int
    largest: int  # elements of the largest parameter
    hidden_size: int
    heads: dict[str, int]  # by kind: "attention", "key-value"
    tied: bool
    savable: tuple[str, ...]  # choices for `modules_to_save`
    tp_specs: tuple[dict, ...]  # AutoTP's layer specs for the modules that it can split
    tp_whole: tuple[str, ...]  # blocks that it would split, but for their adapters
    tp_refusal: str  # why there is nothing to split

    def _bytes(self, setup: Setup, world_size: int) -> tuple[int, int, int]:
        width = 4 if setup.dtype == "fp32" else 2
        replicas = world_size // setup.tp
        weights = self.numel * width * (1 if setup.stage == 3 else replicas)
        gradients = self.trainable * width * (1 if setup.stage >= 2 else replicas)
        states = self.trainable * (8 if width == 4 else 12) * (1 if setup.stage >= 1 else replicas)
        return weights, gradients, states

    def host_bytes(self, setup: Setup, world_size: int, on_gpu: bool) -> int:
        """Return the least host memory that all ranks together need, to load the model or for an Adam step."""
        weights, gradients, states = self._bytes(setup, world_size)
        stepping = 0 if on_gpu else gradients
        for what, size in (("parameters", weights), ("optimizer", states)):
            on_disk = (
                setup.offloads(what) and offload_device(setup._config.get("zero_optimization", {}), what) == "nvme"
            )
            if not on_disk and (setup.offloads(what) or not on_gpu):
                stepping += size
        # Only `zero.Init` spares each rank a whole copy on the host. A function builds its module in fp32.
        loading = 0
        if callable(setup.model):
            loading = world_size * self.numel * 4
        elif setup.stage < 3:
            loading = world_size * self.numel * (4 if setup.dtype == "fp32" else 2)
        return max(loading, stepping)

    def gpu_bytes(self, setup: Setup, world_size: int) -> int:
        """The same for one rank's GPU."""
        weights, gradients, states = self._bytes(setup, world_size)
        kept = weights * (not setup.offloads("parameters")) + (gradients + states) * (not setup.offloads("optimizer"))
        return kept // world_size
