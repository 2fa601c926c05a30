"""Every threat, by the name that `--norm` takes. A new one is a `Region` in a file of its own, and a line here."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Literal

from robust_cusp.errors import InputError
from robust_cusp.threats.epsilon import format_eps

if TYPE_CHECKING:
    from torch import Tensor

    from robust_cusp.threats.region import Region


@dataclass(frozen=True)
class Threat:
    symbol: str
    region: str
    """MODULE:CLASS, imported on first use, since options and reports load without torch."""
    allows: str
    """What an attacker may do, with places for `eps`, for the same in `levels` of 255, and for a `shift`."""
    typical_eps: float = 1.0
    smallest_eps: float = 0.0
    largest_eps: float = math.inf
    too_large: str = "is larger than this threat allows"
    kind: Literal["dense", "sparse", "poses"] = "dense"
    """Small changes to many pixels, large ones to few, or a moved camera. It decides how the attacks search."""
    rounds: int = 1
    draws: int = 1
    """For a sparse one: the rounds of restarts that its search needs, and the starts to pick each from."""
    shrinks: bool = False
    """Its restarts may begin with a larger change. A square cannot shrink and keep what it found."""
    unit: str = "a distance"
    is_whole: bool = False
    """Only whole numbers are sizes."""
    most_for: Callable[[int, int, int], float] = lambda channels, height, width: math.inf
    """The largest size that means anything for images of this shape."""
    title: str = "other changes"
    """For the list of what was not tested."""
    name: str = ""
    mask: "Tensor | None" = None
    memory: dict[bytes, float] = field(default_factory=dict, compare=False)

    @property
    def follows_gradients(self) -> bool:
        return self.kind != "poses"

    def around(self, images: "Tensor", eps: "Tensor | float") -> "Region":
        return resolve_name(self.region).around(images, eps, mask=self.mask, memory=self.memory)

    def in_words(self, eps: float) -> str:
        plural = "" if eps == 1 else "s"
        return self.allows.format(eps=format_eps(eps), levels=eps * 255, shift=eps / 3, s=plural)

    def check(self, epsilons: Iterable[float], option: str = "--eps", shape: Sequence[int] = ()) -> None:
        """With the images' `shape`, once that is known."""
        for eps in epsilons:
            if eps > self.largest_eps:
                raise InputError(f"{option} {eps:g} {self.too_large.format(eps=eps)}.")
            if 0 < eps < self.smallest_eps:
                raise InputError(
                    f"{option} {eps:.3g} changes nothing. Under {self.symbol}, epsilon is {self.unit}: give at least "
                    f"{self.smallest_eps:g}."
                )
            if self.is_whole and eps % 1:
                raise InputError(f"{option} {eps:g} is no whole number. Under {self.symbol}, epsilon is {self.unit}.")
            if shape and eps > (most := self.most_for(*shape)):
                raise InputError(
                    f"{option} {eps:g} is more than images of {shape[1]}x{shape[2]} allow. Under {self.symbol}, "
                    f"epsilon is {self.unit}: give at most {most:g}."
                )


def threat_named(name: str, mask: "Tensor | None" = None) -> Threat:
    """For attacking, with a memory of its own."""
    return replace(THREATS[name], name=name, mask=mask, memory={})


DEFAULT_THREAT = "linf"
THREATS = {
    "linf": Threat(
        "L∞",
        "robust_cusp.threats.linf:LinfBall",
        "change each pixel by up to {levels:.3g} of its 255 levels",
        typical_eps=0.05,
        largest_eps=1.0,
        too_large="is more than the whole pixel range, 0 to 1, under L-inf: did you mean {eps:g}/255? "
        "For an L2 distance, add --norm l2",
        title="a faint change to every pixel (L∞)",
    ),
    "l2": Threat(
        "L2",
        "robust_cusp.threats.l2:L2Ball",
        "change the image by a total distance of up to {eps}, where one pixel from black to white is 1",
        title="a change of limited energy (L2)",
    ),
    "l1": Threat(
        "L1",
        "robust_cusp.threats.l1:L1Ball",
        "make changes that add up to {eps}, where one value from black to white is 1",
        typical_eps=5.0,
        kind="sparse",
        rounds=4,
        shrinks=True,
        unit="the sum of the changes to all values, each from 0 to 1",
        most_for=lambda channels, height, width: channels * height * width,
        title="changes of a limited sum (L1)",
    ),
    "l0": Threat(
        "L0",
        "robust_cusp.threats.l0:L0Ball",
        "give any colour to {eps} pixel{s}",
        typical_eps=4.0,
        kind="sparse",
        draws=6,
        shrinks=True,
        unit="a number of pixel positions",
        is_whole=True,
        most_for=lambda channels, height, width: height * width,
        title="a few pixels of any colour (L0)",
    ),
    "patch": Threat(
        "patch",
        "robust_cusp.threats.patch:Patch",
        "put a square of {eps} by {eps} pixel{s}, with any contents, anywhere",
        typical_eps=4.0,
        kind="sparse",
        rounds=4,
        draws=12,
        unit="the side of a square in pixels",
        is_whole=True,
        most_for=lambda channels, height, width: min(height, width),
        title="a sticker (patch)",
    ),
    "spatial": Threat(
        "spatial",
        "robust_cusp.threats.spatial:Poses",
        "turn the image by up to {eps} degree{s} and shift it by up to {shift:.3g}% of each side, with black corners",
        typical_eps=10.0,
        smallest_eps=0.1,
        largest_eps=180.0,
        too_large="is more than half a turn: under spatial, epsilon is in degrees, up to 180",
        kind="poses",
        unit="an angle in degrees",
        title="rotation and shift (spatial)",
    ),
}
