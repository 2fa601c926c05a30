"""Failed self-checks as findings."""

from robust_cusp.evaluation.records import Finding
from robust_cusp.evaluation.results import Sweep


def check_findings(sweep: Sweep) -> list[Finding]:
    """A cured one says how. The others say what to do, each piece of advice once."""
    found, advised = [], set()
    for name, model in sweep.models.items():
        for check in (check for check in model.checks if check.seen):
            seen = f"{name}: {str(check.seen).rstrip('.')}."
            if check.cured:
                found.append(Finding(check.id, "info", f"{seen} {check.kind.cure}"))
            else:
                advice = "" if (name, check.advice) in advised else f" {check.advice}".rstrip()
                advised.add((name, check.advice))
                found.append(Finding(check.id, "warning", seen + advice))
    return found
