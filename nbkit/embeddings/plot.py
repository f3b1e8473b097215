"""Draw an embeddings study: whether the model learns to stop, and at what cost."""

import functools
import textwrap
import unicodedata
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter, PercentFormatter

from ..errors import SetupError, format_bytes, suggest
from ..views.figure import Picture, plain

_BUILT_IN = {
    "frozen": ("#D55E00", "o"),
    "modules_to_save": ("#0072B2", "s"),
    "trainable_tokens": ("#009E73", "^"),
    "known_end_token": ("#CC79A7", "D"),
}
_OTHERS = (("#E69F00", "v"), ("#56B4E9", "P"), ("#000000", "X"), ("#999999", "*"))
_WIDER_FONTS = ("DejaVu Sans", "Noto Sans CJK SC", "WenQuanYi Zen Hei", "Noto Sans Devanagari", "Noto Sans Thai")
Styles = dict[str, tuple[str, str]]


def _title(axes: Any, finding: str) -> None:
    axes.set_title(textwrap.fill(plain(finding), 62), loc="left", fontsize=12)
    axes.spines[["top", "right"]].set_visible(False)


def _label_ends(axes: Any, points: dict[str, tuple[float, float]], styles: Styles, x: float) -> None:
    """Name each point in a column at `x` (a fraction of the axes), moved apart where names would overlap."""
    above = 1.13
    for arm, point in sorted(points.items(), key=lambda item: -item[1][1]):
        above, colour = min(point[1], above - 0.075), styles[arm][0]
        line = {"arrowstyle": "-", "color": colour, "lw": 0.6, "relpos": (0, 0.5), "ls": ":"}
        place = {"xytext": (x, above), "textcoords": ("axes fraction", "data")}
        axes.annotate(plain(arm[:30]), point, **place, color=colour, va="center", arrowprops=line)


def _curves(axes: Any, results: Any, styles: Styles) -> None:
    ends = {}
    for arm, (colour, marker) in styles.items():
        spread = results.curves[results.curves.arm == arm].groupby("step").p_end.agg(["mean", "min", "max"])
        axes.fill_between(spread.index, spread["min"], spread["max"], color=colour, alpha=0.2, lw=0)
        axes.plot(spread.index, spread["mean"], color=colour, marker=marker, ms=5)
        ends[arm] = spread.index[-1], spread["mean"].iloc[-1]
    _label_ends(axes, ends, styles, 1.01)
    lowest = min(ends, key=lambda arm: ends[arm][1])
    finding = f"P(end token) ends lowest with {lowest}, at {ends[lowest][1]:.2f}"
    capped = results.runs[results.runs.end_token == results.settings["end_token"]].ceiling.dropna()
    if len(capped):
        axes.axhline(capped.max(), color="black", ls="--", lw=1)
        place = {"xycoords": ("axes fraction", "data"), "xytext": (0, 4), "textcoords": "offset points"}
        axes.annotate(f"ceiling of a frozen head: {capped.max():.2f}", (0.99, capped.max()), ha="right", **place)
    axes.set(
        xlabel="training steps (band: range over seeds)", ylabel="P(end token) after the answer", ylim=(-0.03, 1.08)
    )
    _title(axes, finding)


def _stops(axes: Any, results: Any, styles: Styles) -> None:
    for x, (arm, (colour, _)) in enumerate(styles.items()):
        for shift, decoder, hatch in ((-0.2, "greedy", ""), (0.2, "sampled", "//")):
            shares = results.runs[results.runs.arm == arm][f"clean_{decoder}"]
            axes.bar(x + shift, shares.mean(), 0.38, fc=colour, ec="white", hatch=hatch)
            axes.plot([x + shift] * len(shares), shares, "k_", ms=9)
            axes.text(x + shift, shares.max() + 0.02, f"{decoder}\n{shares.mean():.0%}", ha="center", fontsize=8)
    axes.set_xticks(range(len(styles)), [plain(textwrap.fill(arm, 18)) for arm in styles], fontsize=9)
    axes.set(ylabel="answers that stop cleanly", xlabel="dashes: seeds", ylim=(0, 1.17), yticks=[0, 0.25, 0.5, 0.75, 1])
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    means = results.runs.groupby("arm")[["clean_greedy", "clean_sampled"]].mean()
    worst = means.loc[means.clean_sampled.idxmin()]
    sampled, greedy = f"{worst.clean_sampled:.0%}", f"{worst.clean_greedy:.0%}"
    _title(axes, f"With {worst.name}, {sampled} of sampled answers stop cleanly, and {greedy} of greedy ones")


def _cost(axes: Any, results: Any, styles: Styles) -> None:
    by_arm = results.runs.groupby("arm")
    memory, benefit = by_arm.optimizer_bytes.mean(), by_arm.clean_sampled.agg(["mean", "min", "max"])
    for i, (arm, (colour, marker)) in enumerate(styles.items()):
        mean, low, high = benefit.loc[arm]
        axes.vlines(memory[arm], low, high, color=colour)
        axes.plot(memory[arm], mean, marker, color=colour, ms=8 + 3 * (i % 4), mfc="none", mew=2)  # arms may coincide
    _label_ends(axes, {arm: (memory[arm], benefit["mean"][arm]) for arm in styles}, styles, 1.01)
    axes.set(xscale="log", xlim=(memory.min() / 1.5, memory.max() * 1.5), ylim=(-0.03, 1.08))
    axes.set(xlabel="optimizer state on the fullest rank (log scale)", ylabel="sampled answers that stop cleanly")
    axes.set_xticks([memory.min(), memory.max()] if memory.max() > 1.2 * memory.min() else [memory.min()])
    axes.xaxis.set(major_formatter=FuncFormatter(lambda size, _: format_bytes(size)), minor_formatter=NullFormatter())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    cheapest = memory[benefit["mean"] >= benefit["mean"].max() - 0.05].idxmin()
    _title(
        axes, f"{cheapest} comes within 5 points of the best for {format_bytes(memory[cheapest])} of optimizer state"
    )


@functools.cache
def _fonts(families: tuple[str, ...]) -> dict[str, frozenset[int]]:
    """Return the characters of each installed font among `families`, in both its upright and its slanted face."""
    fonts = {}
    for family in families:
        try:
            faces = [font_manager.FontProperties(family=[family], style=style) for style in ("normal", "italic")]
            paths = [font_manager.findfont(face, fallback_to_default=False) for face in faces]
        except ValueError:
            continue
        upright, slanted = (frozenset(font_manager.get_font(path).get_charmap()) for path in paths)
        fonts[family] = upright & slanted
    return fonts


def _sample_fonts() -> dict[str, frozenset[int]]:
    """Return the fonts for samples. Matplotlib draws each character with the first that has it."""
    return _fonts(("monospace", *matplotlib.rcParams["font.family"], *_WIDER_FONTS))


def _visible(character: str) -> str:
    """Return the character; or its escape if it is a control character, or would be drawn as an empty box."""
    is_control = unicodedata.category(character) in ("Cc", "Cf", "Cs", "Zl", "Zp")
    if is_control or not any(ord(character) in font for font in _sample_fonts().values()):
        return character.encode("unicode_escape").decode()
    return character


def _fitted(text: str, width: int, lines: int) -> str:
    shown = "".join(map(_visible, text[: width * lines * 2]))
    is_wide = any(unicodedata.east_asian_width(character) in "WF" for character in shown)
    columns = width * 3 // 5 if is_wide else width  # a Chinese character is 5/3 of a Latin one
    return plain(textwrap.fill(shown, columns, max_lines=lines, placeholder=" …"))


def _samples(axes: Any, results: Any, styles: Styles) -> None:
    """Draw each arm's sampled answers to the first three held-out prompts, from its first seed."""
    sampled = results.generations[results.generations.decoder == "sampled"]
    shown = sampled[sampled.example < 3].drop_duplicates(["arm", "example"])
    arms, width = list(styles), max(8, 76 // len(styles))
    text = {"va": "top", "fontsize": 8, "family": list(_sample_fonts()), "in_layout": False}
    for x, arm in enumerate(arms):
        axes.text(x, -0.16, plain(arm[:width]), color=styles[arm][0], weight="bold", **text)
    for row in shown.itertuples():
        x, y, answer = arms.index(row.arm), row.example, _fitted(row.answer, width, 3)
        if x == 0:
            axes.text(0, y + 0.04, _fitted(row.prompt, 76, 1), color="#555555", style="italic", **text)
        axes.text(x, y + 0.2, f"{answer} ■" if row.clean else answer, **text)
        if not row.clean:
            used, marked = answer.count("\n") + 1, {"fc": "#FBE0D0", "ec": "none", "pad": 1}
            axes.text(x, y + 0.21 + 0.135 * used, "→" + _fitted(row.overrun, width - 1, 5 - used), bbox=marked, **text)
    axes.set(xlim=(0, len(arms)), ylim=(3, -0.2))
    axes.set_axis_off()
    _title(axes, "Sampled answers: ■ is a clean stop, → starts the overrun")


_PANELS = {"curves": _curves, "stops": _stops, "cost": _cost, "samples": _samples}


def embeddings(results: Any, panel: str | None = None) -> Figure:
    """Draw a study on one slide; or one `panel` of it: `"curves"`, `"stops"`, `"cost"` or `"samples"`.

    >>> nbkit.plot.embeddings(results, "curves")
    """
    if not isinstance(getattr(results, "curves", None), pd.DataFrame):
        raise SetupError("Pass what `embeddings.compare` or `embeddings.load` returned.")
    if panel is not None and panel not in _PANELS:
        raise SetupError(f"There is no panel {panel!r}. {suggest(str(panel), _PANELS)}")
    arms = results.runs.arm.unique()
    own = [arm for arm in arms if arm not in _BUILT_IN]
    styles = {arm: _BUILT_IN.get(arm) or _OTHERS[own.index(arm) % len(_OTHERS)] for arm in arms}
    figure = Picture(figsize=(7.2, 4.1) if panel else (14.2, 8), layout="constrained")
    all_axes = [figure.subplots()] if panel else [part.subplots() for part in np.array(figure.subfigures(2, 2)).flat]
    for axes, name in zip(all_axes, [panel] if panel else _PANELS, strict=True):
        _PANELS[name](axes, results, styles)
    settings, seeds = results.settings, results.runs.seed.nunique()
    about = f"{settings['model']}, {settings['steps']} steps, {seeds} {'seeds' if seeds > 1 else 'seed'}"
    figure.supxlabel(
        plain(f"{about}, {results.generations.example.nunique()} held-out prompts"), fontsize=8, color="#555555"
    )
    return figure
