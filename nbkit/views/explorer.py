"""Show a source of tables as a widget: its switches as controls, and its table in several views."""

import dataclasses
import json
from concurrent.futures import Future, ThreadPoolExecutor
from html import escape
from typing import Any

import ipywidgets as widgets
import pandas as pd

from ..config.setup import Lora
from ..engines.deepspeed.config import check_tp
from ..errors import RankError, SetupError
from . import tables
from .memory import memory
from .partitions import partitions
from .snapshot import note, snapshot_bundle
from .source import Switches, TableSource
from .summary import bullets

_CONTROLS = ("stage", "offload", "tp", "world_size", "lora", "modules_to_save", "step")
_LABEL = {"description_width": "120px"}
_BUTTONS = {**_LABEL, "button_width": "auto"}
# JupyterLab marks the chosen button by a shade of grey, which its dark theme all but hides.
_CHOSEN = ".nbkit .jupyter-button.mod-active {background: var(--jp-brand-color1); color: white; font-weight: bold}"


def _code(text: str) -> str:
    return f'<pre style="line-height:1.35;max-height:380px;overflow:auto;margin:0">{escape(text)}</pre>'


class Explorer(widgets.VBox):
    """Show a source's table, which is `.table`. `.ranks` is what the table comes from."""

    def __init__(self, source: TableSource) -> None:
        self.source = source
        self.ranks = source.handle
        self.table: pd.DataFrame = source.partitions()
        self._previous: pd.DataFrame | None = None
        self._worker = ThreadPoolExecutor(1)  # callbacks return at once, and switches run one at a time
        self._latest: Future = self._worker.submit(lambda: None)
        self._clicks = 0
        self._syncing = False
        self._switches = source.switches()  # None for a read-only view
        self._last_lora = Lora()

        self.status, self.hints = widgets.HTML(), widgets.HTML()
        self.refresh = widgets.Button(description="Refresh", icon="refresh", tooltip="Read the ranks again")
        self.refresh.on_click(self._refreshed)
        self.filter = widgets.Text(placeholder="filter by name or status", layout={"width": "260px"})
        self.rank = widgets.Dropdown(layout={"width": "110px"})
        for control in (self.filter, self.rank):
            control.observe(lambda _: self._show_rows(), "value")
        self.rows, self.change, self.json, self.python = (widgets.HTML() for _ in range(4))
        self.pictures = [widgets.Image(layout={"max_width": "100%", "object_fit": "contain"}) for _ in range(2)]
        views = {
            "Table": widgets.VBox([widgets.HBox([self.filter, self.rank]), self.rows]),
            "Partitions": self.pictures[0],
            "Memory": self.pictures[1],
            "Change": self.change,
        }
        if self._switches:
            views |= {"DeepSpeed JSON": self.json, "Python": self.python}
            controls = self._controls()
        else:
            controls = [widgets.HTML(note("Read-only: your own code built this, so nbkit cannot rebuild it."))]
        self.tabs = widgets.Tab(list(views.values()), titles=list(views))
        self.refresh.layout.flex = "none"
        super().__init__([*controls, widgets.HBox([self.refresh, self.status]), self.tabs])
        self._show()

    def _current(self) -> Switches:
        """Return the source's setup, which code may have changed; or its last one, if it has turned read-only."""
        self._switches = self.source.switches() or self._switches
        assert self._switches
        return self._switches

    def _controls(self) -> list[widgets.Widget]:
        self.stage, self.offload, self.tp, self.world_size = (
            widgets.ToggleButtons(description=name, style=_BUTTONS, layout={"flex_flow": "row wrap"})
            for name in ("ZeRO stage", "Offload", "TP size", "World size")
        )
        self.lora = widgets.Checkbox(description="LoRA", indent=False, layout={"width": "auto"})
        self.step = widgets.Checkbox(
            description="Take one step, so that optimizer state exists", indent=False, layout={"width": "auto"}
        )
        self.modules_to_save = widgets.SelectMultiple(description="modules_to_save", style=_LABEL)
        self.modules_to_save.layout.width = "340px"
        self.step.layout.display = None if self._current().can_step else "none"
        self._sync()
        for name in _CONTROLS:
            getattr(self, name).observe(self._clicked, "value")
        left = widgets.VBox([self.stage, self.offload, self.tp, self.world_size], layout={"margin": "0 24px 0 0"})
        right = widgets.VBox([self.lora, self.modules_to_save, self.step])
        style = widgets.HTML(f"<style>{_CHOSEN}</style>", layout={"display": "none"})
        return [widgets.HBox([left.add_class("nbkit"), right], layout={"flex_flow": "row wrap"}), self.hints, style]

    def _sync(self) -> None:
        """Set the controls to the source's setup."""
        current = self._current()
        setup, info, size = current.setup, current.info, current.world_size
        saved = (setup.lora.modules_to_save or ()) if setup.lora else ()
        sizes = sorted({*current.world_sizes, size})
        even = [n for n in sizes if info.heads and not any(heads % n for heads in info.heads.values())]
        self._syncing = True
        try:
            for control, options, value in (
                (self.stage, range(4), setup.stage),
                (self.offload, ["none", "optimizer", "parameters", "both"], setup.offload),
                (self.tp, sorted({1, 2, 4, setup.tp, *even}), setup.tp),
                (self.world_size, sizes, size),
                (self.modules_to_save, dict.fromkeys([*info.savable, *saved]), saved),
            ):
                control.options, control.value = list(options), value
            self.lora.value = bool(setup.lora)
        finally:
            self._syncing = False
        self._show_hints()

    def _show_hints(self) -> None:
        """Say which choices will not work with the others, and why."""
        current = self._current()
        hints = list(current.notes)
        self.modules_to_save.disabled = not self.lora.value
        if not self.lora.value:
            hints.append("modules_to_save needs LoRA: without it, every parameter trains.")
        if self.stage.value < 3:
            hints.append("Offloading the parameters needs stage 3; offloading the optimizer, stage 1 or higher.")
        for tp in self.tp.options:
            try:
                check_tp(current.setup.replace(tp=tp), self.world_size.value, current.info)
            except SetupError as error:
                hints.append(str(error))
                break
        self.hints.value = note("\n".join(hints))

    def _clicked(self, _: Any) -> None:
        if not self._syncing:
            self._submit({name: getattr(self, name).value for name in _CONTROLS})
            self._show_hints()

    def _refreshed(self, _: Any) -> None:
        if self._latest.done():  # otherwise a fresh table is on its way, and this would replace the choice
            self._submit(None)

    def _submit(self, wanted: dict[str, Any] | None) -> None:
        self._clicks += 1
        self.status.value = '<i class="fa fa-spinner fa-spin"></i> Working…'
        self._latest = self._worker.submit(self._apply, self._clicks, wanted)

    def _apply(self, click: int, wanted: dict[str, Any] | None) -> None:
        if click != self._clicks:
            return  # a later click has replaced this one
        try:
            if wanted:
                self._switch(wanted)
            elif self._switches:
                self._sync()
            if click == self._clicks:
                self._previous, self.table = self.table, self.source.partitions()
                self._show(click)
        except Exception as error:  # nobody would see it on this thread
            if click == self._clicks:
                expected = isinstance(error, SetupError | RankError)
                message = f"{error if expected else repr(error)}\nStill showing {self.table.setup.iloc[0]}."
                self.status.value = note(message[-2000:], "--jp-error-color1")

    def _switch(self, wanted: dict[str, Any]) -> None:
        """Apply the controls' values that differ from the source's setup."""
        current = self._current()
        lora = current.setup.lora or self._last_lora
        self._last_lora = dataclasses.replace(lora, modules_to_save=wanted["modules_to_save"])
        arguments = {name: wanted[name] for name in ("stage", "offload", "tp")}
        arguments["lora"] = self._last_lora if wanted["lora"] else None
        changes = {name: value for name, value in arguments.items() if value != getattr(current.setup, name)}
        if wanted["world_size"] != current.world_size:
            changes["world_size"] = wanted["world_size"]
        self.source.apply(changes, step=wanted["step"])

    def _show(self, click: int = 0) -> None:
        compared = [self.table] if self._previous is None else [self._previous, self.table]
        self.pictures[0].value = partitions(self.table).png()
        self.pictures[1].value = memory(*compared).png()
        chosen, present = self.rank.value, sorted(self.table.global_rank.unique().tolist())
        self.rank.options = [("all ranks", -1), *((f"rank {rank}", rank) for rank in present)]
        self.rank.value = chosen if chosen in present else -1
        self._show_rows()
        self.change.value = tables.change_html(self._previous, self.table)
        if self._switches:
            current = self._current()
            config = json.dumps(current.config, indent=2)
            self.json.value = _code(config) + bullets("What nbkit adjusted", current.adjustments)
            self.python.value = _code(current.python)
        if click == self._clicks:
            self.status.value = f"Showing <b>{escape(self.table.setup.iloc[0])}</b>"

    def _show_rows(self) -> None:
        rank = None if self.rank.value in (None, -1) else self.rank.value
        self.rows.value = tables.rows_html(self.table, self.filter.value, rank)

    def wait(self) -> None:
        """Return once the last click has taken effect."""
        self._latest.result()

    def _repr_mimebundle_(self, **kwargs: Any) -> dict[str, Any]:
        """Add a snapshot to the widget, for a saved notebook and for a front end that runs no widget."""
        reason = "They need a running kernel and a front end with ipywidgets 8: run this cell in JupyterLab."
        snapshot = snapshot_bundle(self.table, bytes(self.pictures[0].value), reason)
        return super()._repr_mimebundle_(**kwargs) | snapshot
