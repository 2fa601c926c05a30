"""CUSP's surrogates as they sharpen over training."""

import numpy as np

from robust_cusp.report import style
from robust_cusp.report.style import CaptionedFigure

_SHOWN_EPOCHS = 6


def sharpening_figure(history: np.ndarray) -> CaptionedFigure:
    """`history` is (epochs, images, C, H, W)."""
    epochs = np.unique(np.geomspace(1, len(history), _SHOWN_EPOCHS).round().astype(int))
    figure, panels = style.grid(
        len(epochs), history.shape[1], width=0.8, height=0.8 * history.shape[3] / history.shape[4] + 0.1
    )
    for row, epoch in zip(panels, epochs, strict=True):
        for axes, surrogate in zip(row, history[epoch - 1], strict=True):
            style.picture(axes, surrogate)
        row[0].set_ylabel(f"epoch {epoch}")
    return CaptionedFigure(
        figure, "Surrogates over training", "One validation image of each class, after the epochs named."
    )
