"""Writing a run's figures and its one self-contained page."""

import base64
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from robust_cusp.attacks.checks.kinds import settled
from robust_cusp.evaluation.metrics import RELIABLE_CATCH
from robust_cusp.evaluation.results import Study, Sweep
from robust_cusp.evaluation.seeds import SeedSweep
from robust_cusp.evaluation.verdicts import decide
from robust_cusp.report import score_plots, tables, wording
from robust_cusp.report.classes import classes_figure, weakest_classes
from robust_cusp.report.curves import accuracy_figure, detection_figure, difference_figure, queries_figure
from robust_cusp.report.detectors import detector_row
from robust_cusp.report.findings import heading
from robust_cusp.report.gallery import gallery_figure
from robust_cusp.report.leads import leads_table
from robust_cusp.report.markdown import summary_markdown
from robust_cusp.report.studies import study_figures
from robust_cusp.report.style import CaptionedFigure, house_style
from robust_cusp.threats.epsilon import format_eps


def draw_figures(result: Sweep | Study) -> dict[str, CaptionedFigure]:
    if isinstance(result, Study):
        names = list(result.results.get("classes", {}).get("class_name", ()))
    else:
        names = [
            name for record in result.models.values() for name in (record.name, *record.class_names, *record.scores)
        ]
    with house_style(names):
        if isinstance(result, Study):
            return study_figures(result)
        drawn = {"accuracy": accuracy_figure(result)}
        if isinstance(result, SeedSweep):
            more = {"difference": difference_figure(result), "detection": detection_figure(result)}
            return drawn | {name: figure for name, figure in more.items() if figure}
        if queries := queries_figure(result):
            drawn["queries"] = queries
        if detection := detection_figure(result):
            cells = score_plots.cells(result)
            drawn |= {"detection": detection, "scores": score_plots.distributions_figure(result, cells)}
            drawn["roc"] = score_plots.roc_figure(result, cells)
        if result.settings.review:
            drawn["classes"] = classes_figure(result)
        return drawn | {"gallery": gallery_figure(result)}


def write_report(result: Sweep | Study, folder: Path) -> Path:
    (folder / "figures").mkdir(exist_ok=True)
    figures = {}
    for name, captioned in draw_figures(result).items():
        png = captioned.encoded("png")
        (folder / "figures" / f"{name}.png").write_bytes(png)
        (folder / "figures" / f"{name}.pdf").write_bytes(captioned.encoded("pdf"))
        width = round(captioned.figure.get_figwidth() * 110)
        figures[name] = {
            "title": captioned.title,
            "caption": captioned.caption,
            "png": base64.b64encode(png).decode(),
            "width": width,
        }

    if isinstance(result, Sweep):
        kind = "seeds" if isinstance(result, SeedSweep) else result.record.kind
        template, context = f"{kind}.html", _sweep_context(result)
        (folder / "summary.md").write_text(summary_markdown(result), encoding="utf-8")
    else:
        shown = result.record.shown_tables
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
        environment.get_template(template).render(run=result.record.model_dump(), figures=figures, **context),
        encoding="utf-8",
    )
    return page


def _sweep_context(sweep: Sweep) -> dict[str, Any]:
    context: dict[str, Any] = {
        "heading": heading(sweep.record),
        "accuracy": tables.accuracy_table(sweep),
        "detection": tables.detection_table(sweep),
        "against_softmax": leads_table("Its own score minus the largest softmax", sweep.against_softmax, sweep),
    }
    if isinstance(sweep, SeedSweep):
        title = f"Each method minus {next(iter(sweep.models))}"
        checks = {
            name: settled(check for one in sweep.trainings for check in one.models[name].checks)
            for name in sweep.models
        }
        return context | {"methods": leads_table(title, sweep.methods, sweep), "checks": checks}
    context |= {
        "checks": {name: model.checks for name, model in sweep.models.items()},
        "detectors": [detector_row(sweep, verdict) for verdict in decide(sweep).detectors],
        "reliable_catch": RELIABLE_CATCH,
        "mistakes": tables.mistakes_table(sweep),
        "outsiders": [model for model in sweep.record.models if model.queries],
        "query_limit": sweep.settings.query_limit,
        "reach": wording.eps_in_words(sweep.settings.norm, max(sweep.settings.eps)),
    }
    if sweep.settings.review:
        context |= {
            "results": tables.review_table(sweep),
            "weak": [weakest_classes(sweep, model) for model in sweep.models],
        }
    return context
