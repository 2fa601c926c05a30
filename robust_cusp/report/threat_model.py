"""Where a sweep's threat is filed in the public catalogues."""

from robust_cusp.attacks.registry import OUTSIDERS
from robust_cusp.evaluation.results import Sweep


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
        "mitigation AML.M0015, adversarial input detection": any(map(sweep.claims_detector, sweep.models)),
    }
    return {
        "MITRE ATLAS 5.6.1": "; ".join(entry for entry, applies in atlas.items() if applies),
        "NIST AI 100-2 E2025": "NISTAML.022 Evasion" + "; NISTAML.025 Black-box Evasion" * black_box,
        "Regulation (EU) 2024/1689": "Article 15(5), on adversarial examples and model evasion",
    }
