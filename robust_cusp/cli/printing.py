"""What each command shows when it ends."""

from pathlib import Path

from robust_cusp.evaluation.results import Study, Sweep
from robust_cusp.models.networks.record import TrainingRecord
from robust_cusp.report import tables, terminal
from robust_cusp.report.findings import heading
from robust_cusp.report.wording import percent


def show_result(result: Sweep | Study, folder: Path) -> None:
    if isinstance(result, Study):
        terminal.show_findings(result.record.findings)
        shown = [tables.frame_table(title, result.results[name]) for name, title in result.record.shown_tables.items()]
    else:
        terminal.show_findings(result.record.findings, heading(result.record))
        if result.settings.review:
            shown = [tables.review_table(result, most=8)]
        else:
            most = 8 if terminal.console().width >= 100 else 5
            shown = [tables.accuracy_table(result, most), tables.detection_table(result, most=3)]
    for table in shown:
        terminal.show_table(table)
    print(f"\nReport: {folder / 'report.html'}")


def show_models(models: dict[Path, TrainingRecord]) -> None:
    rows = [
        [folder.name, str(folder), percent(record.validation_accuracy), percent(min(record.validation_recall.values()))]
        for folder, record in models.items()
    ]
    header = ["Method", "Folder", "Validation accuracy", "Lowest class recall"]
    terminal.show_table(tables.Table("Saved models", header, rows, 2))
