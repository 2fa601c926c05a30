"""The commands."""

import atexit
import gc
import inspect
import io
import shlex
import sys
import traceback
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import typer

from robust_cusp import __version__
from robust_cusp.config.options import EXPERIMENT_OPTIONS, flag_of, options_of
from robust_cusp.config.requests import read_request
from robust_cusp.errors import InputError, exits_refused, first_line
from robust_cusp.report.printable import printable

Typed = dict[str, Any]
"""The options that were given, as text."""
NOT_PASSED, BAD_INPUT, CRASHED = 1, 2, 3
_OBJECTS_BETWEEN_COLLECTIONS = 50_000

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"robust-cusp {__version__}")
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """How far does an image classifier's accuracy fall under attack, and does its uncertainty give the attack away?

    Start with: robust-cusp attack --eps 0.01:0.3
    """


def _with_options(job: Callable[..., int | None]) -> Callable[..., int | None]:
    """Register `job(options, **arguments)` as a command that takes its options from the schema."""
    command = job.__name__
    arguments = [parameter for name, parameter in inspect.signature(job).parameters.items() if name != "options"]
    parameters = list(arguments)
    for name, option in options_of(command).items():
        if option.help:
            kind = list[str] | None if option.repeatable else str | None if option.metavar else bool
            declared = typer.Option(
                flag_of(name),
                help=option.help,
                metavar=option.metavar or None,
                rich_help_panel=option.panel,
            )
            default = None if option.metavar else False
            parameters.append(
                inspect.Parameter(
                    name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, declared]
                )
            )

    def run(**typed: Any) -> None:
        given = {argument.name: typed.pop(argument.name) for argument in arguments}
        with exits_refused(typer.Exit, typer.Abort):
            status = job({name: value for name, value in typed.items() if value not in (None, False, [])}, **given)
        raise typer.Exit(status or 0)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app.command(command, help=inspect.getdoc(job))(run)
    return job


def _command() -> str:
    """Without --out, since a folder is never used twice."""
    words = sys.argv[1:]
    kept = (word for before, word in pairwise(["", *words]) if "--out" not in (word.split("=")[0], before))
    return shlex.join(["robust-cusp", *kept])


def _sweep(kind: str, typed: Typed) -> int:
    options = read_request(kind, typed)

    from robust_cusp.api.suites import run_suite
    from robust_cusp.api.sweeps import run_sweep
    from robust_cusp.cli.printing import show_result

    result, folder = run_suite(options, _command()) if options.threats else run_sweep(kind, options, _command())
    if result is None or folder is None:
        return 0
    show_result(result, folder)
    return NOT_PASSED if result.record.blocks_release else 0


@_with_options
def attack(options: Typed) -> int:
    """Train the models if need be, sweep attacks over epsilon, and plot."""
    return _sweep("attack", options)


@_with_options
def review(options: Typed) -> int:
    """Review your own model: the strongest attacks, self-checks, evidence and a verdict."""
    return _sweep("review", options)


@_with_options
def harden(options: Typed) -> None:
    """Fine-tune your own torch model on attacked images, and attack it before and after."""
    request = read_request("harden", options)

    from robust_cusp.api.hardening import run_hardening
    from robust_cusp.cli.printing import show_result

    sweep, folder = run_hardening(request, _command())
    if sweep and folder:
        show_result(sweep, folder)


@_with_options
def compare(
    options: Typed,
    old: Annotated[Path, typer.Argument(help="The earlier run's folder.")],
    new: Annotated[Path, typer.Argument(help="The later run's folder.")],
) -> int:
    """Compare two finished runs on the same images. It needs no model."""
    request = read_request("compare", options)

    from robust_cusp.api.comparing import run_comparison
    from robust_cusp.cli.printing import show_result

    comparison, folder = run_comparison(old, new, request, _command())
    show_result(comparison, folder)
    return NOT_PASSED if comparison.record.blocks_release else 0


@_with_options
def train(options: Typed) -> None:
    """Train and save models only."""
    request = read_request("train", options)

    from robust_cusp.api.training import run_training
    from robust_cusp.cli.printing import show_models

    show_models(run_training(request, _command()))


@_with_options
def experiment(
    options: Typed,
    which: Annotated[str, typer.Argument(metavar="NAME", help=f"{', '.join(EXPERIMENT_OPTIONS)}, or a TOML recipe.")],
) -> None:
    """Run one of the two papers' experiments, or the hardening comparison."""
    is_recipe = which.lower().endswith(".toml")
    if is_recipe and "config" in options:
        raise InputError(f"{which} is already a file of options. Leave --config out.")
    request = read_request("experiment", options | {"config" if is_recipe else "experiment": which})

    from robust_cusp.api.experiments import run_experiment
    from robust_cusp.cli.printing import show_result

    study, folder = run_experiment(request, _command())
    if study and folder:
        show_result(study, folder)


@app.command()
def report(run: Annotated[Path, typer.Argument(help="A run's folder.")]) -> None:
    """Redraw a run's figures and report.html from its stored results."""
    from robust_cusp.api.reports import redraw

    print(printable(f"Report: {redraw(run)}"))


def _complain(*lines: str) -> None:
    print(*map(printable, lines), sep="\n", file=sys.stderr)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows cannot take ε
        sys.stdout.reconfigure(errors="replace")
    # Looking for cycles among the libraries' objects would add a second to their import, and another to the exit.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    try:
        app(prog_name="robust-cusp")
    except InputError as error:
        _complain(f"Error: {error}")
        sys.exit(BAD_INPUT)
    except OSError as error:
        _complain(
            f"Error: a file could not be read or written ({first_line(error)}). Free some disk space or fix the "
            "permissions, then repeat the command with the same --out: finished work is kept."
        )
        sys.exit(BAD_INPUT)
    except Exception:  # Python's own status for a crash, 1, would read as a failed gate
        _complain(*traceback.format_exc().splitlines())
        sys.exit(CRASHED)
