"""What a sweep is asked to do, checked without importing anything heavy."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from robust_cusp.errors import InputError, unknown_name
from robust_cusp.threats.epsilon import NORM_NAMES, check_linf

EFFORTS = ("quick", "standard", "thorough")
METHODS = ("baseline", "cusp", "dirichlet")
BACKBONES = ("preact-resnet18", "lenet", "vgg", "vgg-large")
DEFAULT_ATTACKS = ("fgm", "fgsm", "pgd", "adaptive")
REVIEW_ATTACKS = ("worst-case", "adaptive")
EIGHT_BIT = "worst-case-8bit"
ITERATIVE = ("pgd", "apgd", "apgd-ce", "apgd-dlr", "apgd-t")
CONVERGING = {*ITERATIVE, "worst-case", "adaptive"}
"""Our attacks that follow the gradient as far as it leads."""
TRANSFER = "transfer"
"""Stands for the attack where an image that was made for another model broke this one."""
NO_ANSWER = -1
"""The prediction where a model returns NaN."""

# Each attack, with its norm if that is fixed. Library attacks under other norms, such as L0, are not offered.
ATTACK_NORMS: dict[str, str | None] = {
    "fgm": "l2",
    "fgsm": "linf",
    **dict.fromkeys(["pgd", "apgd", "apgd-ce", "apgd-dlr", "apgd-t", "square", "worst-case", "adaptive", "autoattack"]),
    **dict.fromkeys(["art:FastGradientMethod", "art:ProjectedGradientDescent", "art:MomentumIterativeMethod"]),
    **dict.fromkeys(
        ["art:AutoProjectedGradientDescent", "art:AutoConjugateGradient", "art:SquareAttack", "art:HopSkipJump"]
    ),
    **dict.fromkeys(["art:BasicIterativeMethod", "art:CarliniLInfMethod"], "linf"),
    **dict.fromkeys(["art:CarliniL2Method", "art:DeepFool"], "l2"),
    **{f"torchattacks:{name}": None for name in ("APGD", "APGDT", "FAB", "Square")},
    **{f"torchattacks:{name}": "l2" for name in ("PGDL2", "CW", "DeepFool")},
    **{f"torchattacks:{name}": "linf" for name in ("FGSM", "FFGSM", "RFGSM", "BIM", "PGD", "EOTPGD", "TPGD", "UPGD")},
    **{
        f"torchattacks:{name}": "linf"
        for name in ("MIFGSM", "NIFGSM", "SINIFGSM", "VMIFGSM", "VNIFGSM", "DIFGSM", "Jitter")
    },
}
_SHORT_NAMES = {
    "art:fgm": "art:FastGradientMethod",
    "art:pgd": "art:ProjectedGradientDescent",
    "art:bim": "art:BasicIterativeMethod",
    "art:apgd": "art:AutoProjectedGradientDescent",
    "art:square": "art:SquareAttack",
}
STOP_AT_THE_BOUNDARY = {
    *("worst-case", EIGHT_BIT, "square", "art:SquareAttack", "art:HopSkipJump", "art:DeepFool", "art:CarliniL2Method"),
    *("art:CarliniLInfMethod", "torchattacks:Square", "torchattacks:FAB", "torchattacks:CW", "torchattacks:DeepFool"),
}
"""Where the prediction has only just changed, any score looks good, so these say nothing about detection."""

SCORE_METHODS = {
    **dict.fromkeys(["cusp-mse", "cusp-bce", "cusp-cnn"], ("cusp",)),
    "ce-tcp": ("baseline", "cusp"),
    "dirichlet-tcp": ("dirichlet",),
}
"""The scores that only some methods have."""
FEATURE_SCORES = ("geometrical", "distance", "trust", "covariance", "pca", "distillation", "certificates")
SCORES = ("max-softmax", "entropy", "functional", "odin", "random", *SCORE_METHODS, *FEATURE_SCORES)
SAMPLE_COLUMNS = (
    "model", "attack", "norm", "eps", "index", "label", "prediction", "perturbation", "target_score", "breaking_eps",
    "broken_by",
)  # fmt: skip


def attack_name(typed: str) -> str:
    known = {name.lower(): name for name in ATTACK_NORMS} | _SHORT_NAMES
    if typed.lower() in known:
        return known[typed.lower()]
    if typed.lower().endswith(":autoattack"):
        raise InputError(f"{typed} is weaker than the standard AutoAttack. Use --attacks autoattack, or worst-case.")
    library = typed.lower().rpartition(":")[0]
    choices = [name for name in ATTACK_NORMS if name.rpartition(":")[0] == library]
    raise unknown_name(
        "attack",
        typed,
        choices
        if library and choices
        else [*(n for n in ATTACK_NORMS if ":" not in n), "art:NAME", "torchattacks:NAME"],
    )


def check_own_score_name(name: str) -> None:
    if name in (*SCORES, *SAMPLE_COLUMNS, "all") or name.endswith("_threshold") or not re.fullmatch(r"\w[\w.-]*", name):
        raise InputError(f"A score of your own cannot be called {name!r}. Give it another name, of letters and digits.")


@dataclass(frozen=True)
class SweepSettings:
    eps: tuple[float, ...]
    attacks: tuple[str, ...] = ()
    """Empty for the default ones."""
    review: bool = False
    norm: str = "linf"
    steps: int | None = None
    effort: str = "standard"
    scores: tuple[str, ...] = ()
    """Those that `adaptive` aims at; empty for each model's own."""
    samples: int | None = None
    seed: int = 0
    min_clean_accuracy: float | None = None
    evidence: int = 200
    fail_under: float | None = None
    max_undetected: float | None = None
    attack_settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.norm not in NORM_NAMES:
            raise unknown_name("norm", self.norm, NORM_NAMES)
        if self.effort not in EFFORTS:
            raise unknown_name("effort", self.effort, EFFORTS)
        for name in ("min_clean_accuracy", "fail_under", "max_undetected"):
            if (share := getattr(self, name)) is not None and not 0 <= share <= 1:
                raise InputError(
                    f"--{name.replace('_', '-')} {share:g} is not a share. Give 0 to 1, such as 0.5 for 50%."
                )
        for name, least in (("steps", 1), ("samples", 1), ("seed", 0), ("evidence", 0)):
            if (count := getattr(self, name)) is not None and count < least:
                raise InputError(f"--{name} {count} is too small. Give {least} or more.")
        if self.is_gated and max(self.eps) == 0:
            raise InputError("A gate needs an attack, and epsilon 0 allows none. Give an --eps above 0, such as 8/255.")
        object.__setattr__(self, "attacks", self._resolved_attacks())
        if all(self.norm_of(attack) != self.norm for attack in self.attacks):  # fgm alone is an L2 run
            object.__setattr__(self, "norm", self.norm_of(self.attacks[0]))
        object.__setattr__(
            self, "attack_settings", {attack_name(name): dict(values) for name, values in self.attack_settings.items()}
        )
        for name in self.attack_settings:
            if not is_library(name):
                raise InputError(f"attack-settings are for library attacks, not {name}. Use --steps or --effort.")
        if any(self.norm_of(attack) == "linf" for attack in self.attacks):
            check_linf(self.eps)

    @property
    def is_gated(self) -> bool:
        return self.fail_under is not None or self.max_undetected is not None

    def _resolved_attacks(self) -> tuple[str, ...]:
        attacks = [attack_name(name) for name in self.attacks]
        if self.review:
            attacks += REVIEW_ATTACKS
        elif not attacks:
            attacks = [name for name in DEFAULT_ATTACKS if name != "fgsm" or self.norm == "linf" or max(self.eps) <= 1]
        # A gate may only rest on the strongest attacks.
        attacks += REVIEW_ATTACKS if self.max_undetected is not None else ["worst-case"] * (self.fail_under is not None)
        return tuple(dict.fromkeys(attacks))

    def norm_of(self, attack: str) -> str:
        return ATTACK_NORMS.get(attack) or self.norm

    def steps_of(self, attack: str) -> int:
        return self.steps or (100 if attack.startswith("apgd") else 20)


def is_library(attack: str) -> bool:
    return ":" in attack or attack == "autoattack"
