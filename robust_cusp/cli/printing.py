"""What each command shows when it ends."""

from pathlib import Path

from robust_cusp.evaluation.results import Comparison, Study
from robust_cusp.evaluation.runs import Finished
from robust_cusp.evaluation.suites import Suite
from robust_cusp.models.networks.record import TrainingRecord
from robust_cusp.report import tables, terminal
from robust_cusp.report.brief import brief_of
from robust_cusp.report.comparison import comparison_brief
from robust_cusp.report.printable import printable
from robust_cusp.report.suite import suite_brief
from robust_cusp.report.wording import percent


def show_result(result: Finished, folder: Path) -> None:
    if isinstance(result, Study):
        terminal.show_findings(result.record.findings)
        for name, title in result.record.shown_tables.items():
            terminal.show_table(tables.frame_table(title, result.results[name]))
    elif isinstance(result, Comparison):
        terminal.show_brief(comparison_brief(result))
    elif isinstance(result, Suite):
        terminal.show_brief(suite_brief(result))
    else:
        has_room = result.settings.review or terminal.console().width >= 100
        terminal.show_brief(brief_of(result, most=8 if has_room else 5))
    print(f"\nReport: {printable(str(folder / 'report.html'))}")


def show_models(models: dict[Path, TrainingRecord]) -> None:
    rows = [
        [folder.name, str(folder), percent(record.validation_accuracy), percent(min(record.validation_recall.values()))]
        for folder, record in models.items()
    ]
    header = ["Method", "Folder", "Validation accuracy", "Lowest class recall"]
    terminal.show_table(tables.Table("Saved models", header, rows, 2))
