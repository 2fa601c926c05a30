"""Every threat, by the name that `--norm` takes. A new one is a `Region` in a file of its own, and a line here."""

import math
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING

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
    """What an attacker may do, with places for `eps` and for the same in `levels` of 255."""
    typical_eps: float = 1.0
    largest_eps: float = math.inf
    too_large: str = "is larger than this threat allows"

    def around(self, images: "Tensor", eps: "Tensor | float") -> "Region":
        return resolve_name(self.region).around(images, eps)

    def in_words(self, eps: float) -> str:
        return self.allows.format(eps=format_eps(eps), levels=eps * 255)

    def check(self, eps: float, option: str = "--eps") -> None:
        if eps > self.largest_eps:
            raise InputError(f"{option} {eps:g} {self.too_large.format(eps=eps)}.")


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
    ),
    "l2": Threat(
        "L2",
        "robust_cusp.threats.l2:L2Ball",
        "change the image by a total distance of up to {eps}, where one pixel from black to white is 1",
    ),
}
