"""What a sweep comes to, in a sentence or two with no figures."""

from collections import defaultdict

from robust_cusp.attacks.checks.kinds import Check
from robust_cusp.evaluation.results import Sweep
from robust_cusp.evaluation.verdicts import accuracy_doubts, gates_of
from robust_cusp.report.wording import listed
from robust_cusp.threats.epsilon import format_eps

_KEPT = {
    "critical": "loses most of its accuracy under attack",
    "warning": "loses part of its accuracy under attack",
    "info": "keeps nearly all of its accuracy under these attacks",
}
_IN_DOUBT = "The robustness of {} is inconclusive: the attacks may not have worked on it."
_TOO_WEAK = "These attacks alone cannot show that {} is robust; add pgd or worst-case to --attacks."
_TOO_FEW = "{} meets a gate on these images, but they are too few for a pass."
_MISSED = {
    "fail-under": "{} is not accurate enough under attack to meet its gate at ε = @.",
    "max-undetected": "{} lets more attacks by without an alarm than its gate allows at ε = @.",
    "max-target-rate": "{} gives the target's answer more often than its gate allows at ε = @.",
}


def robustness_headline(sweep: Sweep, model: str) -> tuple[str, str]:
    """Its severity, and the sentence, with a place for the model's name."""
    clean, record = sweep.clean_accuracy(model)["accuracy"], sweep.models[model]
    if sweep.settings.eps[-1] == 0 or clean == 0:
        cause = "it gets no clean image right" if sweep.settings.eps[-1] else "epsilon 0 allows no change"
        return "warning", f"The robustness of {{}} was not tested: {cause}."
    if record.target is not None:
        return _target_headline(sweep, model)
    kept = sweep.curve(model)["accuracy"].iloc[-1] / clean
    severity = "critical" if kept < 0.5 else "warning" if kept < 0.9 else "info"
    if severity != "critical" and accuracy_doubts(sweep, model):
        return "warning", _IN_DOUBT
    if severity != "critical" and not record.has_strong_attack:
        return "warning", _TOO_WEAK
    within = f", within {sweep.settings.query_limit:,} queries an image" * bool(record.queries)
    return severity, f"{{}} {_KEPT[severity]} at the sizes tested{within}."


def _target_headline(sweep: Sweep, model: str) -> tuple[str, str]:
    rate, name = 1 - sweep.curve(model)["accuracy"].iloc[-1], str(sweep.target).replace("{", "{{").replace("}", "}}")
    if rate <= 0.5 and accuracy_doubts(sweep, model):
        return "warning", _IN_DOUBT
    if rate <= 0.5 and not sweep.models[model].has_strong_attack:
        return "warning", _TOO_WEAK
    severity, share = ("critical", "most") if rate > 0.5 else ("warning", "some") if rate else ("info", "none")
    return severity, f"{{}} can be made to say {name} for {share} of the images, at the sizes tested."


def headlines(sweep: Sweep, doubts: dict[str, Check]) -> list[str]:
    """Models of which the same is said share a sentence."""
    said: dict[str, list[str]] = defaultdict(list)
    gates = [gate for one in sweep.trainings for gate in gates_of(one)]
    for model in sweep.models:
        own = [gate for gate in gates if gate.model == model]
        sentences = [
            _MISSED[gate.name].replace("@", format_eps(gate.eps)) for gate in own if gate.verdict.status == "fail"
        ]
        if any(gate.verdict.shortage for gate in own):
            sentences.append(_TOO_FEW)
        if not own:
            sentences.append(robustness_headline(sweep, model)[1])
        if model in doubts:
            sentences.append(_IN_DOUBT if doubts[model].score is None else "The detector of {} is inconclusive.")
        for sentence in dict.fromkeys(sentences or ["{} meets every gate, against the strongest attacks tried."]):
            said[sentence].append(model)
    return [
        sentence.format(
            names[0] if len(names) == 1 else f"{'Each' if sentence[0] == '{' else 'each'} of {listed(names)}"
        )
        for sentence, names in said.items()
    ]
