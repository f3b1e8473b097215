"""Define what the explorer asks of a source of tables: live ranks, or a plan."""

from dataclasses import dataclass
from typing import Any, Protocol

import pandas as pd

from ..config.setup import Setup
from ..models.info import ModelInfo


@dataclass(frozen=True, kw_only=True)
class Switches:
    """Describe the setup behind a table, and the choices that the controls may offer."""

    setup: Setup
    world_size: int
    world_sizes: list[int]
    info: ModelInfo
    can_step: bool
    notes: list[str]  # shown under the controls
    config: dict[str, Any]  # DeepSpeed's
    adjustments: list[str]
    python: str  # code that gives the same table


class TableSource(Protocol):
    """Give a partition table, and change the setup behind it where that is possible."""

    @property
    def handle(self) -> object:
        """Return what the user gets as the explorer's `.ranks`."""

    def partitions(self) -> pd.DataFrame:
        """Return the table as it is now."""

    def switches(self) -> Switches | None:
        """Return the current setup, or None if the last table came from something that cannot be rebuilt."""

    def apply(self, changes: dict[str, Any], step: bool) -> None:
        """Change arguments of the setup, or `world_size`. With `step`, make sure that one step has been taken."""
