"""Name the ways to put ranks on GPUs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    name: str
    world_size: int
    gpus: tuple[int, ...]  # what `launch` gets as `device`
    uses_nccl: bool

    def __str__(self):
        return self.name


ONE_RANK = Layout("one_rank", world_size=1, gpus=(0,), uses_nccl=True)
SHARED_GPU = Layout("shared_gpu", world_size=2, gpus=(0,), uses_nccl=False)
TWO_GPUS = Layout("two_gpus", world_size=2, gpus=(0, 1), uses_nccl=True)
SECOND_GPU = Layout("second_of_two_gpus", world_size=1, gpus=(1,), uses_nccl=True)
TWO_RANKS = [SHARED_GPU, TWO_GPUS]
