"""Writing a run's figures and its one self-contained page."""

import base64
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from robust_cusp.epsilon import format_eps
from robust_cusp.evaluation.verdicts import decide
from robust_cusp.metrics import RELIABLE_CATCH
from robust_cusp.report import score_plots, tables, wording
from robust_cusp.report.classes import classes_plate, weakest_classes
from robust_cusp.report.curves import accuracy_plate, detection_plate
from robust_cusp.report.detectors import detector_row
from robust_cusp.report.findings import heading
from robust_cusp.report.gallery import gallery_plate
from robust_cusp.report.markdown import summary_markdown
from robust_cusp.report.studies import study_plates
from robust_cusp.report.style import Plate, house_style
from robust_cusp.results import Study, Sweep


def plates(result: Sweep | Study) -> dict[str, Plate]:
    if isinstance(result, Study):
        names = list(result.results.get("classes", {}).get("class_name", ()))
    else:
        names = [
            name
            for facts in result.models.values()
            for name in (facts["name"], *facts["class_names"], *facts["scores"])
        ]
    with house_style(names):
        if isinstance(result, Study):
            return study_plates(result)
        drawn = {"accuracy": accuracy_plate(result)}
        if detection := detection_plate(result):
            cells = score_plots.cells(result)
            drawn |= {"detection": detection, "scores": score_plots.distributions_plate(result, cells)}
            drawn["roc"] = score_plots.roc_plate(result, cells)
        if result.settings["review"]:
            drawn["classes"] = classes_plate(result)
        return drawn | {"gallery": gallery_plate(result)}


def write_report(result: Sweep | Study, folder: Path) -> Path:
    (folder / "figures").mkdir(exist_ok=True)
    figures = {}
    for name, plate in plates(result).items():
        png = plate.encoded("png")
        (folder / "figures" / f"{name}.png").write_bytes(png)
        (folder / "figures" / f"{name}.pdf").write_bytes(plate.encoded("pdf"))
        width = round(plate.figure.get_figwidth() * 110)
        figures[name] = {
            "title": plate.title,
            "caption": plate.caption,
            "png": base64.b64encode(png).decode(),
            "width": width,
        }

    if isinstance(result, Sweep):
        template, context = "review.html" if result.settings["review"] else "attack.html", _sweep_context(result)
        (folder / "summary.md").write_text(summary_markdown(result), encoding="utf-8")
    else:
        shown = result.record["shown_tables"]
        template, context = (
            "study.html",
            {"tables": [tables.frame_table(title, result.results[name]) for name, title in shown.items()]},
        )
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(percent=wording.percent, with_interval=wording.with_interval, eps=format_eps)
    page = folder / "report.html"
    page.write_text(
        environment.get_template(template).render(run=result.record, figures=figures, **context), encoding="utf-8"
    )
    return page


def _sweep_context(sweep: Sweep) -> dict[str, Any]:
    context = {
        "heading": heading(sweep.record),
        "checks": sweep.checks,
        "detectors": [detector_row(sweep, verdict) for verdict in decide(sweep).detectors],
        "reliable_catch": RELIABLE_CATCH,
        "accuracy": tables.accuracy_table(sweep),
        "detection": tables.detection_table(sweep),
        "mistakes": tables.mistakes_table(sweep),
        "reach": wording.plain_budget(sweep.settings["norm"], max(sweep.settings["eps"])),
    }
    if sweep.settings["review"]:
        context |= {
            "results": tables.review_table(sweep),
            "weak": [weakest_classes(sweep, model) for model in sweep.models],
        }
    return context
