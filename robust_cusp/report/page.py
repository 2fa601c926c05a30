"""Writing a run's figures, its one self-contained page, and its summaries."""

import base64
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from robust_cusp.evaluation.records import JudgedRecord
from robust_cusp.evaluation.results import Comparison, Study
from robust_cusp.evaluation.runs import Finished
from robust_cusp.evaluation.suites import Suite
from robust_cusp.report import tables, wording
from robust_cusp.report.brief import Brief, brief_of
from robust_cusp.report.comparison import comparison_brief, comparison_context, comparison_figures
from robust_cusp.report.junit import junit_xml
from robust_cusp.report.markdown import summary_markdown
from robust_cusp.report.studies import study_figures
from robust_cusp.report.style import CaptionedFigure, house_style
from robust_cusp.report.suite import suite_brief, suite_context, suite_figures
from robust_cusp.report.sweeps import sweep_context, sweep_figures
from robust_cusp.threats.epsilon import format_eps


def draw_figures(result: Finished) -> dict[str, CaptionedFigure]:
    if isinstance(result, Comparison):
        with house_style([*result.record.leading_eps, *result.results["difference"]["old_model"].unique()]):
            return comparison_figures(result)
    if isinstance(result, Study):
        with house_style([*result.results.get("classes", {}).get("class_name", ()), *result.record.given_models]):
            return study_figures(result)
    if isinstance(result, Suite):
        with house_style(name for one in result.sweeps for name in (*one.models, one.target or "")):
            return suite_figures(result)
    with house_style(name for one in result.record.models for name in (one.name, *one.class_names, *one.scores)):
        return sweep_figures(result)


def write_report(result: Finished, folder: Path) -> Path:
    figures = _written_figures(draw_figures(result), folder / "figures")
    if isinstance(result, Study):
        shown = [tables.frame_table(title, result.results[name]) for name, title in result.record.shown_tables.items()]
        template, context = "study.html", dict[str, Any](tables=shown)
    elif isinstance(result, Comparison):
        _write_summaries(brief := comparison_brief(result), result.record, folder)
        template, context = "compare.html", comparison_context(result) | {"overview": brief.overview}
    elif isinstance(result, Suite):
        _write_summaries(brief := suite_brief(result), result.record, folder)
        template, context = "suite.html", suite_context(result) | {"overview": brief.overview}
    else:
        _write_summaries(brief := brief_of(result, most=4), result.record, folder)
        template, context = "sweep.html", sweep_context(result) | {"overview": brief.overview}
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(percent=wording.percent, eps=format_eps)
    html = environment.get_template(template).render(run=result.record.model_dump(), figures=figures, **context)
    (page := folder / "report.html").write_text(html, encoding="utf-8")
    return page


def _written_figures(drawn: dict[str, CaptionedFigure], folder: Path) -> dict[str, dict[str, Any]]:
    """As the page embeds them."""
    folder.mkdir(exist_ok=True)
    figures = {}
    for name, captioned in drawn.items():
        (folder / f"{name}.png").write_bytes(png := captioned.encoded("png"))
        (folder / f"{name}.pdf").write_bytes(captioned.encoded("pdf"))
        figures[name] = {
            "title": captioned.title,
            "caption": captioned.caption,
            "png": base64.b64encode(png).decode(),
            "width": round(captioned.figure.get_figwidth() * 110),
        }
    return figures


def _write_summaries(brief: Brief, record: JudgedRecord, folder: Path) -> None:
    overview, warnings = (
        brief.overview,
        (finding.message for finding in brief.findings if finding.severity == "warning"),
    )
    steps = (f"{step.text} {step.command}".strip() for step in overview.steps)
    details = "\n".join([overview.heading, " ".join(overview.sentences), *warnings, *steps])
    (folder / "summary.md").write_text(summary_markdown(brief), encoding="utf-8")
    (folder / "junit.xml").write_text(junit_xml(record, details), encoding="utf-8")
