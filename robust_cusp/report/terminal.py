"""Progress bars, tables and findings in the terminal."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.progress import Progress as Bars
from rich.table import Table as RichTable
from rich.text import Text

from robust_cusp.evaluation.records import Finding
from robust_cusp.report.brief import Brief
from robust_cusp.report.printable import printable
from robust_cusp.report.tables import Table
from robust_cusp.runtime.progress import Advance, Progress

_MARKS = {"critical": ("!", "bold red"), "warning": ("!", "bold yellow"), "info": ("-", "dim")}
_TONES = {"pass": "bold green", "fail": "bold red", "inconclusive": "bold yellow", "ungated": "bold"}
_SECONDS_BETWEEN_LINES = 30


def console(stderr: bool = False) -> Console:
    made = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not made.is_terminal:
        made.width = max(made.width, 120)
    return made


def _text(words: str, style: str = "") -> Text:
    return Text(printable(words), style)


def say(message: str) -> None:
    console(stderr=True).print(printable(message), soft_wrap=True)


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """Bars in a terminal; in a log, a line now and then."""
    errors = console(stderr=True)
    if not errors.is_terminal:
        yield _log_lines
        return
    columns = [TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()]
    with Bars(
        *columns,
        TimeRemainingColumn(),
        TextColumn("left"),
        console=errors,
        refresh_per_second=2,
        speed_estimate_period=600,
    ) as bars:

        def start(name: str, total: float) -> Advance:
            # A hair under the total, which a sum of fractions may otherwise never reach.
            task = bars.add_task(printable(name), total=total * (1 - 1e-9))
            return lambda amount: bars.advance(task, amount)

        yield start


def _log_lines(name: str, total: float) -> Advance:
    say(name)
    started = said = time.monotonic()
    done = 0.0

    def advance(amount: float) -> None:
        nonlocal done, said
        done += amount
        if time.monotonic() - said > _SECONDS_BETWEEN_LINES and 0 < done < total * 0.999:
            said = time.monotonic()
            say(f"{name}: {done / total:.0%}, about {(said - started) * (total - done) / done:.0f} s left")

    return advance


def show_table(table: Table) -> None:
    if table.rows:
        drawn = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
        for place, title in enumerate(table.header):
            drawn.add_column(_text(title), justify="left" if place < table.text_columns else "right", overflow="fold")
        for row in table.rows:
            drawn.add_row(*map(_text, row))
        console().print(Text(f"\n{printable(table.title)}" * bool(table.title), "bold"), drawn, sep="\n")


def show_findings(findings: Iterable[Finding]) -> None:
    drawn = RichTable.grid(padding=(0, 1))
    for finding in findings:
        drawn.add_row(Text(*_MARKS[finding.severity]), _text(finding.message))
    console().print("", drawn, sep="\n")


def show_brief(brief: Brief) -> None:
    overview, out = brief.overview, console()
    out.print(_text(overview.heading, _TONES[overview.verdict]), _text(" ".join(overview.sentences)), sep="\n")
    show_table(overview.table)
    show_findings(brief.findings)
    for table in brief.tables:
        show_table(table)
    if overview.steps:
        out.print(Text("\nWhat to do next", "bold"))
    for step in overview.steps:
        out.print(_text(step.text))
        if step.command:  # on one line, to be copied
            out.print(f"  {printable(step.command)}", soft_wrap=True)
