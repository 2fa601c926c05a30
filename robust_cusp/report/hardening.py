"""What `harden` adds to the report of its two models."""

import shlex
from collections.abc import Iterator

from robust_cusp.evaluation.records import Finding, HardeningRecord
from robust_cusp.evaluation.releases import Pair
from robust_cusp.evaluation.results import Sweep
from robust_cusp.evaluation.verdicts import accuracy_doubts
from robust_cusp.report.leads import points
from robust_cusp.report.tables import Table
from robust_cusp.report.wording import percent

_CHANGES = {"better": "rose", "worse": "fell"}


def hardening_headlines(sweep: Sweep, record: HardeningRecord) -> list[str]:
    before, after = sweep.models
    changes = Pair(sweep, before, sweep, after).curve.set_index("eps")
    attacked, clean = changes.loc[record.eps], changes.loc[0.0]
    if accuracy_doubts(sweep, after):
        gain = "No gain is claimed: the attacks may not have worked on the hardened model."
    else:
        gain = (
            f"Accuracy under attack {_CHANGES.get(attacked['verdict'], 'did not clearly change')} ({points(attacked)})."
        )
    return [gain, f"Clean accuracy {_CHANGES.get(clean['verdict'], 'did not clearly change')} ({points(clean)})."]


def hardening_findings(sweep: Sweep, record: HardeningRecord) -> Iterator[Finding]:
    rows = sweep.clean[list(sweep.models)[1]]
    if rows["prediction"].nunique() == 1 < rows["label"].nunique():
        message = "The hardened model gives every image the same class, so its accuracy under attack means nothing."
        yield Finding("collapsed-classes", "warning", f"{message} Harden it at a smaller --eps or --learning-rate.")
    yield Finding(
        "hardening",
        "info",
        f"Trained with the loss {record.loss} and {record.steps} steps of PGD on {record.images:,} images. Epoch "
        f"{record.kept_epoch} of {len(record.epochs)} did best under attack on {record.validation_images:,} validation "
        "images, and was kept. The figures before and after are on other images.",
    )


def review_again(record: HardeningRecord) -> tuple[str, str]:
    if record.test_from_pool:
        return f"It has now seen most of this data. Review --weights {shlex.quote(record.weights)} on other images.", ""
    return (
        f"Repeat your review with --weights {shlex.quote(record.weights)} and a new --out. Then compare the two:",
        "robust-cusp compare OLD_REVIEW NEW_REVIEW",
    )


def epochs_table(record: HardeningRecord) -> Table:
    rows = [
        [f"{epoch}{' (kept)' * (epoch == record.kept_epoch)}", percent(clean), percent(attacked)]
        for epoch, (attacked, clean) in enumerate(record.epochs, 1)
    ]
    return Table("Accuracy on validation images", ["Epoch", "Clean", "Under PGD"], rows)
