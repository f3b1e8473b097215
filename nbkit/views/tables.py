"""Render the partition table, and the change between two of them, as bounded HTML."""

import re
from html import escape

import pandas as pd

from ..errors import format_bytes
from .figure import unwrapped
from .style import KINDS
from .summary import bullets

MAX_ROWS = 100
_SHOWN = ["parameter", "global_rank", "full_shape", "tp_shape", "local_shape", "shard_start", "shard_numel", "status"]


def _html(frame: pd.DataFrame) -> str:
    head, body = frame.astype(object).where(frame.notna(), "").to_html(index=False, border=0).split("<tbody>")
    head = head.replace("_", "_<br>")  # the headings are wider than their numbers
    body = re.sub(r"(?<=[._])(?=[a-z])", "<wbr>", body)  # names wrap, where the last columns would be cut off
    # JupyterLab styles a table only inside this class.
    style = "overflow:auto;max-height:380px;padding:0;--jp-ui-font-size1:11px"
    return f'<div class="jp-RenderedHTMLCommon" style="{style}">{head}<tbody>{body}</div>'


def rows_html(table: pd.DataFrame, text: str = "", rank: int | None = None, limit: int = MAX_ROWS) -> str:
    """Render the rows whose name, aliases or status contain every word of `text`."""
    rows = table if rank is None else table[table.global_rank == rank]
    aliases = rows.aliases.map(" ".join).astype(str)
    searched = (rows.parameter + " " + aliases + " " + rows.status.fillna("")).str.lower()
    for word in text.lower().split():
        rows = rows[searched[rows.index].str.contains(word, regex=False)]
    shown = rows[[*_SHOWN, "trainable", *KINDS]].head(limit)
    shown = shown.assign(parameter=shown.parameter.str.removeprefix("base_model.model."))
    shown[list(KINDS)] = shown[list(KINDS)].map(format_bytes)
    if rows.tp_dim.isna().all():
        shown = shown.drop(columns="tp_shape")
    return f"<div>{len(shown):,} of {len(rows):,} rows</div>{_html(shown)}"


def _fullest_rank(table: pd.DataFrame) -> pd.Series:
    held = table.groupby("global_rank")[list(KINDS)].sum()
    return held.loc[held.sum(axis=1).idxmax()]


def _percent_change(old: int, new: int) -> str:
    if old:
        return f"{(new - old) / old:+.0%}"
    return "new" if new else ""


def change_html(before: pd.DataFrame | None, after: pd.DataFrame) -> str:
    """Render how the fullest rank's memory and the parameters' layouts differ between two tables."""
    if before is None:
        return "Change a switch to compare two setups."
    old, new = _fullest_rank(before), _fullest_rank(after)
    memory = pd.DataFrame(
        {
            "on the fullest rank": [name for name, _, _ in KINDS.values()],
            "before": old.map(format_bytes).to_numpy(),
            "now": new.map(format_bytes).to_numpy(),
            "change": [_percent_change(a, b) for a, b in zip(old, new, strict=True)],
        }
    )
    columns = ["global_rank", "tp_shape", "local_shape", "shard_start", "shard_numel", "trainable"]
    was, now = (_layouts(table, columns) for table in (before, after))
    changes = {
        "Parameters that are new": [name for name in now if name not in was],
        "Parameters that are gone": [name for name in was if name not in now],
        "Parameters that are laid out differently": [name for name in now if was.get(name, now[name]) != now[name]],
    }
    heading = f"<div>{escape(before.setup.iloc[0])} → <b>{escape(after.setup.iloc[0])}</b></div>"
    return heading + _html(memory) + "".join(bullets(title, names) for title, names in changes.items())


def _layouts(table: pd.DataFrame, columns: list[str]) -> dict[str, list]:
    layouts: dict[str, list] = {}
    for name, *layout in table[["parameter", *columns]].itertuples(index=False):
        layouts.setdefault(unwrapped(name), []).append(layout)
    return layouts
