"""Where a sweep's threat is filed in the public catalogues, and what it leaves out."""

from collections.abc import Sequence

from robust_cusp.attacks.registry import OUTSIDERS
from robust_cusp.evaluation.results import Sweep
from robust_cusp.report.wording import listed
from robust_cusp.threats.registry import THREATS


def filed_under(sweep: Sweep) -> dict[str, str]:
    """Entries by their source, with its version."""
    models = sweep.record.models
    white_box = any(not model.queries for model in models)
    black_box = any(model.queries or set(model.attacks) & set(OUTSIDERS) for model in models)
    atlas = {
        "AML.T0015 Evade AI Model": True,
        "AML.T0043.000 Craft Adversarial Data, white-box": white_box,
        "AML.T0043.001 Craft Adversarial Data, black-box": black_box,
        "AML.T0043.002 Craft Adversarial Data, transfer": len(models) > 1 or any(one.surrogates for one in models),
        "mitigation AML.M0003, hardening": True,
        "mitigation AML.M0015, adversarial input detection": sweep.claims_any_detector,
    }
    return {
        "MITRE ATLAS 5.6.1": "; ".join(entry for entry, applies in atlas.items() if applies),
        "NIST AI 100-2 E2025": "NISTAML.022 Evasion" + "; NISTAML.025 Black-box Evasion" * black_box,
        "Regulation (EU) 2024/1689": "Article 15(5), on adversarial examples and model evasion",
    }


def untested(sweeps: Sequence[Sweep]) -> list[str]:
    """What none of these sweeps tried, in a sentence each."""
    whole = {sweep.norm for sweep in sweeps if not (sweep.target or sweep.settings.mask)}
    ran = {sweep.norm for sweep in sweeps}
    others = [threat.title for name, threat in THREATS.items() if name not in ran]
    gaps = ["Larger changes, and changes of other kinds: " + "; ".join([*others, "crops, blur or compression"]) + "."]
    for sweep in (sweep for sweep in sweeps if sweep.norm not in whole):
        wider = ["any other wrong answer"] * bool(sweep.target) + ["pixels outside the mask"] * bool(
            sweep.settings.mask
        )
        gaps.append(f"Under {THREATS[sweep.norm].symbol}: {listed(wider)}.")
    if len(sweeps) > 1:
        gaps.append("Two of these changes made to one image together.")
    if any(model.queries and sweep.settings.follows_gradients for sweep in sweeps for model in sweep.record.models):
        gaps.append("An attacker with the weights, or with more queries; and whether uncertainty gives an attack away.")
    return [
        *dict.fromkeys(gaps),
        "Attacks in the physical world, or through resizing and whatever else comes before the model in production.",
        "Poisoned training data, backdoors, theft of the model, and leaks of its training data.",
        "Images unlike those that were tested.",
    ]
