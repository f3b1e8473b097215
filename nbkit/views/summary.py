"""Render `Ranks` as text and as HTML."""

from dataclasses import dataclass
from html import escape

import pandas as pd

from ..errors import format_bytes
from ..runtime.messages import GpuMemory
from .style import KINDS

_MUTED = "color:var(--jp-ui-font-color2,#666)"
_CELL = "text-align:left;padding:2px 12px 2px 0;white-space:nowrap"


def bullets(title: str, items: list[str]) -> str:
    """Return a folded HTML list, or nothing if there are no items."""
    rows = "".join(f"<li>{escape(item)}</li>" for item in items)
    return f"<details><summary>{escape(title)} ({len(items)})</summary><ul>{rows}</ul></details>" if items else ""


def _html_row(tag: str, cells: list[str]) -> str:
    return "<tr>" + "".join(f'<{tag} style="{_CELL}">{cell}</{tag}>' for cell in cells) + "</tr>"


@dataclass
class Summary:
    setup: str
    state: str
    devices: list[str]
    backend: str
    versions: dict[str, str]
    pins: tuple[str, ...]
    adjustments: list[str]
    table: pd.DataFrame | None
    gpus: list[GpuMemory]

    def _headline(self) -> str:
        return f"Ranks: {self.setup}" + (f" [{self.state}]" if self.state else "")

    def _details(self) -> list[str]:
        count, devices = len(self.devices), ", ".join(dict.fromkeys(self.devices))
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        pinned = f" (pinned: {', '.join(self.pins)})" if self.pins else ""
        ranks = "1 rank" if count == 1 else f"{count} ranks"
        return [f"{ranks} on {devices}, over {self.backend}", versions + pinned]

    def text(self) -> str:
        return "\n  ".join([self._headline(), *self._details(), *(f"adjusted: {note}" for note in self.adjustments)])

    def _memory(self) -> str:
        held = None if self.table is None else self.table.groupby("global_rank")[list(KINDS)].sum()
        if held is None and not self.gpus:
            return ""
        head, rows = ["rank", "device"], [[str(rank), escape(device)] for rank, device in enumerate(self.devices)]
        if held is not None:
            head += ["", *(f'<span style="color:{colour}">■</span> {name}' for name, colour, _ in KINDS.values())]
            most = max(held.sum(axis=1).max(), 1) if len(held) else 1
            for rank, sizes in held.reindex(range(len(rows)), fill_value=0).iterrows():
                bar = "".join(
                    f'<div style="width:{200 * sizes[column] / most:.0f}px;background:{colour}"></div>'
                    for column, (_, colour, _) in KINDS.items()
                )
                rows[rank] += [f'<div style="display:flex;height:12px">{bar}</div>', *map(format_bytes, sizes)]
        if self.gpus:
            head += ["GPU", "free", "allocated", "peak"]
            for row, gpu in zip(rows, self.gpus, strict=True):
                row += [escape(gpu.name), *map(format_bytes, (gpu.free, gpu.allocated, gpu.peak))]
        lines = [_html_row("th", head), *(_html_row("td", row) for row in rows)]
        return f'<table style="margin:6px 0;table-layout:auto">{"".join(lines)}</table>'

    def html(self) -> str:
        details = "".join(f'<div style="{_MUTED}">{escape(line)}</div>' for line in self._details())
        adjustments = bullets("What nbkit adjusted", self.adjustments)
        body = f"<b>{escape(self._headline())}</b>{details}{self._memory()}{adjustments}"
        return f'<div style="color:var(--jp-ui-font-color1,inherit);line-height:1.5">{body}</div>'
