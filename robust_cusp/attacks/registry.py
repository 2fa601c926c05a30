"""Every attack, by the name that `--attacks` takes. A new one is a `Run` in a file of its own, and a line here."""

import re
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from robust_cusp.errors import InputError, unknown_name
from robust_cusp.models.answers import Access
from robust_cusp.threats.registry import THREATS

if TYPE_CHECKING:
    from robust_cusp.attacks.task import Run

WORST_CASE, ADAPTIVE, REPLAY = "worst-case", "adaptive", "replay"
# These stand for an attack in the results, but cannot be asked for.
CLEAN, EIGHT_BIT, TRANSFER = "clean", "worst-case-8bit", "transfer"
DEFAULT_ATTACKS = ("fgm", "fgsm", "pgd", ADAPTIVE)
REVIEW_ATTACKS = (WORST_CASE, ADAPTIVE)
OUTSIDERS = ("scores-only", "labels-only")
DEFAULT_STEPS, DEFAULT_QUERIES = 20, 10_000
_LIBRARY = "robust_cusp.attacks.libraries:run"


@dataclass(frozen=True)
class Attack:
    name: str
    run: "str | Run"
    """Or MODULE:FUNCTION, imported on first use, since options and reports load without torch."""
    threats: tuple[str, ...] = ()
    """Empty for all. An attack with only one runs under it, whatever the threat of the run."""
    access: Access = "weights"
    steps: int | None = None
    """Its default, if it takes --steps."""
    converges: bool = False
    """It follows the gradient as far as that leads, so an image that survives it says something."""
    stops_at_boundary: bool = False
    """Where the prediction has only just changed, any score looks good, so it says nothing about detection."""
    cost: float = 20
    """Rough gradients for one image and one epsilon, for the progress bar, if it takes no --steps."""
    settings: tuple[str, ...] = ()
    """Its own options in `robust_cusp.attack`. A library's are those of its class."""
    is_users: bool = False

    @property
    def function(self) -> "Run":
        return resolve_name(self.run) if isinstance(self.run, str) else self.run

    @property
    def is_library(self) -> bool:
        return self.run == _LIBRARY

    def threat_in(self, threat: str) -> str:
        """The threat under which it runs, in a run of this one."""
        if len(self.threats) > 1 and threat not in self.threats:
            raise InputError(f"{self.name} works only with --norm {' or '.join(self.threats)}. Leave it out.")
        return self.threats[0] if len(self.threats) == 1 else threat


def _ours(name: str, module: str, **traits: Any) -> Attack:
    return Attack(name, f"robust_cusp.attacks.{module}:run", **traits)


def _theirs(library: str, names: str, threats: str, **traits: Any) -> list[Attack]:
    return [
        Attack(f"{library}:{name}", _LIBRARY, tuple(threats.split()), steps=DEFAULT_STEPS, **traits)
        for name in names.split()
    ]


_PGD_SETTINGS = ("step_size", "random_start", "keep_best")
_OUTSIDER = {"stops_at_boundary": True, "cost": 2000, "settings": ("queries",)}
_APGD = ("apgd", "apgd-ce", "apgd-dlr", "apgd-t")
ATTACKS = {
    attack.name: attack
    for attack in (
        _ours("fgm", "gradient.one_step", threats=("l2",), cost=0.5),
        _ours("fgsm", "gradient.one_step", threats=("linf",), cost=0.5),
        _ours("pgd", "gradient.pgd", steps=DEFAULT_STEPS, converges=True, settings=_PGD_SETTINGS),
        *(_ours(name, "gradient.apgd", steps=100, converges=True) for name in _APGD),
        _ours("square", "black_box.square", access="scores", stops_at_boundary=True, cost=1000),
        _ours(WORST_CASE, "worst_case.search", converges=True, stops_at_boundary=True, cost=400),
        _ours(ADAPTIVE, "adaptive.search", converges=True, cost=25, settings=("score", "threshold")),
        _ours(OUTSIDERS[0], "black_box.search", access="scores", **_OUTSIDER),
        _ours(OUTSIDERS[1], "black_box.search", access="labels", **_OUTSIDER),
        Attack("autoattack", _LIBRARY, ("linf", "l2"), converges=True, cost=1000),
        *_theirs("art", "FastGradientMethod ProjectedGradientDescent MomentumIterativeMethod", "linf l2"),
        *_theirs("art", "AutoProjectedGradientDescent AutoConjugateGradient", "linf l2"),
        *_theirs("art", "SquareAttack HopSkipJump", "linf l2", access="scores", stops_at_boundary=True),
        *_theirs("art", "BasicIterativeMethod", "linf"),
        *_theirs("art", "CarliniLInfMethod", "linf", stops_at_boundary=True),
        *_theirs("art", "CarliniL2Method DeepFool", "l2", stops_at_boundary=True),
        *_theirs("torchattacks", "APGD APGDT", "linf l2"),
        *_theirs("torchattacks", "FAB", "linf l2", stops_at_boundary=True),
        *_theirs("torchattacks", "Square", "linf l2", access="scores", stops_at_boundary=True),
        *_theirs("torchattacks", "PGDL2", "l2"),
        *_theirs("torchattacks", "CW DeepFool", "l2", stops_at_boundary=True),
        *_theirs("torchattacks", "FGSM FFGSM RFGSM BIM PGD EOTPGD TPGD UPGD MIFGSM NIFGSM SINIFGSM", "linf"),
        *_theirs("torchattacks", "VMIFGSM VNIFGSM DIFGSM Jitter", "linf"),
    )
}
_SHORT_NAMES = {
    "art:fgm": "art:FastGradientMethod",
    "art:pgd": "art:ProjectedGradientDescent",
    "art:bim": "art:BasicIterativeMethod",
    "art:apgd": "art:AutoProjectedGradientDescent",
    "art:square": "art:SquareAttack",
}


def require_suited(attack: Attack, threat: str, has_target: bool, has_mask: bool) -> None:
    """Another library's or the user's attack knows nothing of a target, and would only look weak."""
    kind, is_theirs = THREATS[attack.threat_in(threat)].kind, attack.is_library or attack.is_users
    if kind == "poses" and attack.name not in (WORST_CASE, ADAPTIVE, *OUTSIDERS):
        raise InputError(f"{attack.name} changes pixels, which --norm {threat} does not allow. Use worst-case.")
    if kind == "sparse" and attack.access == "labels":
        raise InputError(f"Under --norm {threat} the search needs scores, and labels are too little. Use scores-only.")
    if (has_target and is_theirs and attack.name != REPLAY) or (has_mask and attack.is_library):
        option = "--target" if has_target else "--mask"
        raise InputError(f"{attack.name} cannot be told of {option}. Use pgd, apgd or worst-case, or give --replay.")


def attack_forms() -> list[str]:
    """The names, with one for all of each library's."""
    return list(dict.fromkeys(re.sub(":.*", ":NAME", name) for name in ATTACKS))


def attack_named(typed: str) -> Attack:
    known = {name.lower(): name for name in ATTACKS} | _SHORT_NAMES
    if typed.lower() in known:
        return ATTACKS[known[typed.lower()]]
    if typed.lower().endswith(":autoattack"):
        raise InputError(f"{typed} is weaker than the standard AutoAttack. Use --attacks autoattack, or worst-case.")
    library = typed.lower().rpartition(":")[0]
    theirs = [name for name in ATTACKS if name.startswith(f"{library}:")]
    raise unknown_name("attack", typed, theirs or [*attack_forms(), "FILE.py:FUNCTION"])


def converges(name: str) -> bool:
    """For the names in a run's results, of which some may be its user's."""
    return name in ATTACKS and ATTACKS[name].converges


def stops_at_boundary(name: str) -> bool:
    return name == EIGHT_BIT or (name in ATTACKS and ATTACKS[name].stops_at_boundary)
