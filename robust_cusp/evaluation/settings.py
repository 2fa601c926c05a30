"""What a sweep was asked to do, with every default filled in."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from robust_cusp.attacks.registry import DEFAULT_QUERIES, DEFAULT_STEPS, Attack
from robust_cusp.errors import InputError
from robust_cusp.models.answers import ACCESSES, Access
from robust_cusp.threats.masks import Mask
from robust_cusp.threats.registry import DEFAULT_THREAT, THREATS

EFFORTS = ("quick", "standard", "thorough")
Limits = float | tuple[tuple[float, float | None], ...]
"""A gate's share; or several, each with the epsilon at which it holds, or None for all."""


def each_limit(limits: Limits | None) -> tuple[tuple[float, float | None], ...]:
    return () if limits is None else limits if isinstance(limits, tuple) else ((limits, None),)


@dataclass(frozen=True)
class SweepSettings:
    eps: tuple[float, ...]
    attacks: tuple[str, ...]
    review: bool = False
    norm: str = DEFAULT_THREAT
    steps: int | None = None
    effort: str = "standard"
    scores: tuple[str, ...] = ()
    """The built-in ones that `adaptive` aims at; empty for each model's own."""
    samples: int | None = None
    seed: int = 0
    min_clean_accuracy: float | None = None
    evidence: int = 200
    fail_under: Limits | None = None
    max_undetected: Limits | None = None
    attack_settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    save_images: bool = False
    access: Access | None = None
    """As the user declared it."""
    queries: int | None = None
    target: str | None = None
    """As the user named it."""
    max_target_rate: Limits | None = None
    mask: Mask | None = None

    @property
    def follows_gradients(self) -> bool:
        return THREATS[self.norm].follows_gradients

    @property
    def query_limit(self) -> int:
        return self.queries or DEFAULT_QUERIES

    def require_fit(self, shape: tuple[int, ...], model: str) -> None:
        """Of the sizes and the mask to the images that a model takes."""
        THREATS[self.norm].check(self.eps, shape=shape)
        if (mask := self.mask) and (mask.height, mask.width) != shape[1:]:
            raise InputError(
                f"The mask {mask.source} is {mask.height}x{mask.width}, but {model} takes images of "
                f"{shape[1]}x{shape[2]}, after any resizing. Draw it at that size."
            )

    def access_to(self, most: Access) -> Access:
        return max(most, self.access or most, key=ACCESSES.index)

    @property
    def is_gated(self) -> bool:
        return any(gate is not None for gate in (self.fail_under, self.max_undetected, self.max_target_rate))

    def steps_of(self, attack: Attack) -> int:
        return self.steps or attack.steps or DEFAULT_STEPS
