"""What every figure is made on, and from."""

import io

import pandas as pd
from matplotlib.figure import Figure

from ..errors import SetupError
from .style import KINDS


class Picture(Figure):
    """A figure that a notebook shows without pyplot, whose global state is not safe on a widget's thread."""

    def png(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png", dpi=100, facecolor="white")
        return buffer.getvalue()

    def _repr_png_(self) -> bytes:
        return self.png()


def plain(text: str) -> str:
    """Users' names stay text: matplotlib reads what is between dollar signs as a formula."""
    return text.replace("$", r"\$")


def panels(*tables: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    """Each setup's rows, with what its label does not share with the others."""
    needed = ["parameter", "global_rank", "setup", *KINDS]
    if not tables or not all(isinstance(t, pd.DataFrame) and len(t) and set(needed) <= set(t) for t in tables):
        raise SetupError("Pass rows of `ranks.partitions()`, with all its columns and at least one row.")
    found = [(str(label), rows) for table in tables for label, rows in table.groupby("setup", sort=False)]
    for label, rows in found:
        if rows.duplicated(["parameter", "global_rank"]).any():
            raise SetupError(f"Two tables are labelled {label!r}. Tell them apart with `table.assign(setup=...)`.")
    shared = set.intersection(*(set(label.split(", ")) for label, _ in found))
    return [(", ".join(p for p in label.split(", ") if p not in shared) or label, rows) for label, rows in found]
