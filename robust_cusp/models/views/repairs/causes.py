"""The ways in which a gradient gets lost, each with its cure, in the words of the report."""

from collections.abc import Iterable
from typing import NamedTuple

CAUSES = {
    "quantised": ("its layers are quantised", "a float twin of those layers"),
    "foreign": ("values leave torch, as for NumPy or Pillow", "a bridge across that part"),
    "differenced": ("values leave torch, as for NumPy", "differences in the model's outputs"),
    "opaque": ("an operation has no gradient", "a bridge across it"),
    "rounding": ("values are rounded or cast to integers", "passing the gradient straight through"),
    "ripple": ("a fast ripple drowns the slope", "leaving the ripple out"),
    "threshold": ("values meet a hard threshold", "a smooth step in its place"),
    "purified": ("the image is reworked before a layer reads it", "a bridge from the pixels to that layer"),
    "off": ("gradients are switched off or redefined", "forcing the true ones on"),
    "detached": ("a value is detached", "forcing its gradient on"),
    "precision": ("it computes in 16 bits", "a float32 twin"),
    "tap": ("the logits are reworked", "climbing the last layer's logits instead"),
    "neighbours": ("the nearest stored examples vote", "a soft vote of them all"),
    "readout": ("no layer gives logits", "a linear read-out fitted to its features"),
    "converted": ("it runs outside torch", "a float copy of its graph in torch"),
    "surrogate": ("it gives none that is of use", "the gradient of --surrogate"),
}
STEPS = ("rounding", "quantised", "threshold")
BRIDGES = ("foreign", "opaque", "purified")
GUESSES = ("purified", "surrogate")
"""Nothing in the pass shows that these are needed, and on a sound network they can win a race by chance."""


class Cause(NamedTuple):
    kind: str
    place: str = ""


def in_words(causes: Iterable[Cause], subject: str = "Its gradient") -> str:
    places = {cause.kind: cause.place for cause in sorted(causes, reverse=True)}
    if places.keys() & {"foreign", "quantised"}:  # which bring these with them
        places = {kind: place for kind, place in places.items() if kind not in ("detached", "rounding")}
    kinds = [kind for kind in CAUSES if kind in places]
    lost = ", and where ".join(CAUSES[kind][0] + f" ({places[kind]})" * bool(places[kind]) for kind in kinds)
    return f"{subject} is lost where {lost}. It was repaired by {', and by '.join(CAUSES[kind][1] for kind in kinds)}."
