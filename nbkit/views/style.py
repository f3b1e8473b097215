"""Give each rank and each kind of memory one colour in every picture, and format bytes."""

import math

# Okabe–Ito
RANK_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#999999")
KINDS = {  # column: name, colour, hatch
    "param_bytes": ("parameters", "#56B4E9", ""),
    "grad_bytes": ("gradients", "#E69F00", "///"),
    "optimizer_bytes": ("optimizer", "#009E73", "..."),
}
PLAN_NOTE = (
    "A plan is arithmetic, not a run. It leaves out activations, buffers, communication buckets, gathered parameters, "
    "the step's fp32 copy of the gradients, and the whole gradients that stage 1 holds until backward ends."
)
_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


def rank_colour(rank: int) -> str:
    return RANK_COLOURS[rank % len(RANK_COLOURS)]


def byte_unit(size: float) -> tuple[int, str]:
    """Return the bytes in the largest unit that `size` reaches, and that unit's name."""
    power = min(int(math.log2(max(abs(size), 1)) // 10), len(_UNITS) - 1)
    return 1024**power, _UNITS[power]


def format_bytes(size: float) -> str:
    scale, unit = byte_unit(size)
    decimals = 0 if scale == 1 or abs(size) >= 100 * scale else 1
    return f"{size / scale:,.{decimals}f} {unit}"
