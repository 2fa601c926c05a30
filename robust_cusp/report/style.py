"""The look that all figures share."""

import io
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator, PercentFormatter

from robust_cusp.report.fonts import can_draw, families_for
from robust_cusp.threats.epsilon import format_eps
from robust_cusp.threats.registry import THREATS

GREY = "#555555"
DASHES = ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (7, 3)))
_PALETTE = sns.color_palette("colorblind").as_hex()
_OWN_COLOURS = {"baseline": _PALETTE[0], "cusp": _PALETTE[1], "dirichlet": _PALETTE[2]}
_MOST_TICKS = 5


@dataclass(frozen=True)
class CaptionedFigure:
    figure: Figure
    title: str
    caption: str

    def encoded(self, kind: str) -> bytes:
        with mpl.rc_context({"pdf.fonttype": 42}):
            metadata: dict[str, Any] = {"CreationDate": None} if kind == "pdf" else {}
            self.figure.savefig(buffer := io.BytesIO(), format=kind, dpi=150, metadata=metadata)
        self.figure.set_layout_engine("none")  # laying it out again would take as long as drawing it
        return buffer.getvalue()


@contextmanager
def house_style(names: Iterable[str] = ()) -> Iterator[None]:
    """`names` are those that the figures may show."""
    own = {
        "axes.spines.top": False,
        "axes.spines.right": False,
        "grid.color": "#e6e6e6",
        "font.family": families_for(names),
    }
    with sns.axes_style("whitegrid"), sns.plotting_context("paper"), mpl.rc_context(own):  # type: ignore[arg-type]
        yield


def text(words: str, longest: int = 36) -> str:
    """Users' text, which matplotlib would read as mathematics between dollar signs."""
    words = "".join(character if can_draw(character) else "?" for character in words)
    return (words if len(words) <= longest else words[: longest - 1] + "…").replace("$", r"\$")


def class_text(name: str, label: int, longest: int) -> str:
    """Its number, if no installed font has its script. The page's tables still show the name."""
    return text(name if can_draw(name) else f"class {label}", longest)


def colours(names: Iterable[str]) -> dict[str, str]:
    """Our three methods keep their colours in every run; other names take the colours left over."""
    names = list(names)
    spare = [colour for colour in _PALETTE if colour not in {_OWN_COLOURS.get(name) for name in names}]
    others = [name for name in names if name not in _OWN_COLOURS]
    return {name: _OWN_COLOURS.get(name) or spare[others.index(name) % len(spare)] for name in names}


def grid(rows: int, columns: int, width: float = 2.7, height: float = 2.4, **shared: Any) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(max(columns * width, 5.2) + 0.4, rows * height + 0.5), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, gridspec_kw={"wspace": 0.06}, **shared)


def wrapped_grid(panels: int, most: int = 4, **options: Any) -> tuple[Figure, list[Axes]]:
    figure, axes = grid(-(-panels // most), min(panels, most), **options)
    for spare in axes.flat[panels:]:
        spare.remove()
    return figure, list(axes.flat[:panels])


def legend(figure: Figure, entries: dict[str, dict[str, Any]]) -> None:
    handles = [Line2D([], [], **style) for style in entries.values()]
    columns = min(len(entries), max(2, int(figure.get_figwidth() / (0.6 + 0.07 * min(36, max(map(len, entries)))))))
    figure.legend(handles, [text(name) for name in entries], loc="outside upper center", ncols=columns, frameon=False)


def is_geometric(epsilons: Sequence[float]) -> bool:
    return len(epsilons) > 2 and min(epsilons) > 0 and np.diff(epsilons).max() > 2.5 * np.diff(epsilons).min()


def eps_axis(axes: Axes, epsilons: Sequence[float], norm: str) -> None:
    if is_geometric(epsilons):
        axes.set_xscale("log")
    ticks = list(epsilons[:: -math.ceil(len(epsilons) / _MOST_TICKS)])
    axes.set_xticks(ticks, [format_eps(tick, 3 if tick >= 10 or round(tick, 3) == tick else 2) for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel(f"ε ({THREATS[norm].symbol})")


def share_axis(axes: Axes, label: str) -> None:
    axes.set(ylim=(-0.03, 1.03), ylabel=label)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def chance_line(axes: Axes) -> None:
    axes.axhline(0.5, color=GREY, linewidth=0.8, linestyle=(0, (2, 2)))
    axes.annotate(
        "chance", (1, 0.5), xycoords=("axes fraction", "data"), ha="right", va="bottom", color=GREY, fontsize=7
    )


def picture(axes: Axes, image: np.ndarray, colour_map: str = "gray") -> None:
    """Draw a (C, H, W) image with pixels in [0, 1]."""
    pixels = image.astype(np.float32).transpose(1, 2, 0) if len(image) == 3 else image[0].astype(np.float32)
    axes.imshow(pixels, cmap=colour_map, vmin=0, vmax=1, interpolation="nearest")
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set(visible=True, linewidth=0.5)
