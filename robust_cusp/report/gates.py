"""Gates and verdicts in words."""

from math import isnan

from robust_cusp.evaluation.records import Finding, GateRecord, Status, SweepRecord
from robust_cusp.evaluation.verdicts import Gate
from robust_cusp.report.wording import percent
from robust_cusp.threats.epsilon import format_eps

# What each gate measures, and which way the truth may lie if the attack did not work.
_MEASURES = {
    "fail-under": ("worst-case accuracy", "far lower"),
    "max-undetected": ("the share wrong and unflagged", "far higher"),
    "max-target-rate": ("the target rate", "far higher"),
    "max-drop": ("the drop in accuracy", "another"),
}
_VERBS = {"pass": "passes", "fail": "fails", "inconclusive": "cannot pass"}
OUTCOMES = {"pass": "passed", "fail": "failed", "inconclusive": "inconclusive"}


def tone_of(status: Status, is_gated: bool) -> str:
    """With no gate there is nothing to pass, and the word would read as praise."""
    return "ungated" if status == "pass" and not is_gated else status


def plain_heading(status: Status, is_gated: bool) -> str:
    words = OUTCOMES | {"ungated": "no gate was set, and the self-checks leave no doubt"}
    return f"Verdict: {words[tone_of(status, is_gated)]}"


def heading(record: SweepRecord) -> str:
    assert record.verdict is not None
    if record.hardening and record.verdict == "pass":
        return "Trained, and the self-checks leave no doubt"
    words = plain_heading(record.verdict, bool(record.gates))
    if record.format_version == 1 and record.verdict == "pass":
        words += f", by the weaker checks of robust-cusp {record.versions['robust-cusp']}"
    if any(model.queries for model in record.models):
        words += f", within {record.settings.query_limit:,} queries an image"
    return words


def as_typed(name: str, limit: float, eps: float | None) -> str:
    return f"--{name} {limit:g}" + ("" if eps is None else f"@{format_eps(eps)}")


def gate_record(gate: Gate) -> GateRecord:
    status, (measure, truth) = gate.verdict.status, _MEASURES[gate.name]
    option = as_typed(gate.name, gate.limit, gate.eps if gate.is_at_one_eps else None)
    where = "on clean images" if gate.eps == 0 else f"at ε = {format_eps(gate.eps)}"
    measure, where = ("the share that survives every threat", "") if isnan(gate.eps) else (measure, where)
    if gate.value < 0:
        found = f"accuracy is {-100 * gate.value:.1f} points higher {where}"
    else:
        amount = f"{100 * gate.value:.1f} points" if gate.name == "max-drop" else percent(gate.value)
        found = (
            f"{measure} is {amount} ({round(gate.value * gate.images):,} of {gate.images:,} images) {where}".rstrip()
        )
    if status == "inconclusive":
        found += f", but the attack may not have worked, and the true figure may be {truth}"
    return GateRecord(
        gate=gate.name,
        model=gate.model,
        value=gate.value,
        limit=gate.limit,
        eps=None if isnan(gate.eps) else gate.eps,
        is_at_one_eps=gate.is_at_one_eps,
        status=status,
        passed=status == "pass",
        reasons=list(dict.fromkeys(check.id for check in gate.verdict.reasons)),
        message=f"{gate.model} {_VERBS[status]} {option}: {found}.",
    )


def gate_finding(gate: GateRecord) -> Finding:
    return Finding("gate", "info" if gate.passed else "critical", gate.message)
