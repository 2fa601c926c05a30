"""The commands."""

import inspect
import io
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from robust_cusp import __version__
from robust_cusp.config import requests
from robust_cusp.config.options import Options, options_of, resolve
from robust_cusp.errors import InputError, exits_refused, first_line

NOT_PASSED, BAD_INPUT, CRASHED = 1, 2, 3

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
    """Register `job(options, **arguments)` as a command that takes its options from the shared table."""
    command = job.__name__
    arguments = [parameter for name, parameter in inspect.signature(job).parameters.items() if name != "options"]
    parameters = list(arguments)
    for name, option in options_of(command).items():
        if option.help:
            kind = list[str] | None if option.repeatable else str | None if option.metavar else bool
            declared = typer.Option(
                f"--{name.replace('_', '-')}",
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
            status = job(typed, **given)
        raise typer.Exit(status or 0)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app.command(command, help=inspect.getdoc(job))(run)
    return job


def _sweep(options: Options, review: bool) -> int:
    settings = requests.sweep_settings(options, review)
    recipe = requests.base_recipe(options)

    from robust_cusp.api.training import sweep_job

    return 0 if sweep_job(options, settings, recipe) else NOT_PASSED


@_with_options
def attack(options: Options) -> int:
    """Train the models if need be, sweep attacks over epsilon, and plot."""
    return _sweep(resolve("attack", options), review=False)


@_with_options
def review(options: Options) -> int:
    """Review your own model: the strongest attacks, self-checks, evidence and a verdict."""
    return _sweep(resolve("review", options), review=True)


@_with_options
def train(options: Options) -> None:
    """Train and save models only."""
    options = resolve("train", options)
    if options.get("batch_size") == 1:
        raise InputError("Batch norm cannot train on one image at a time. Give --batch-size 2 or more.")
    recipe = requests.base_recipe(
        options | ({"train_batch_size": options["batch_size"]} if "batch_size" in options else {})
    )

    from robust_cusp.api.training import train_job

    train_job(options, recipe)


@_with_options
def experiment(
    options: Options,
    name: Annotated[str, typer.Argument(help="label-flip, ood, failure, corruption, hardening, or a TOML recipe.")],
) -> None:
    """Run one of the two papers' experiments, or the hardening comparison."""
    request = requests.experiment_request(name, options)

    from robust_cusp.api.experiments import experiment_job

    experiment_job(*request)


@app.command()
def report(run: Annotated[Path, typer.Argument(help="A run's folder.")]) -> None:
    """Redraw a run's figures and report.html from its stored results."""
    from robust_cusp.evaluation.results import Sweep
    from robust_cusp.evaluation.runs import read_run
    from robust_cusp.report.findings import conclude
    from robust_cusp.report.page import write_report

    result = read_run(run)
    if isinstance(result, Sweep) and "verdict" not in result.record:  # migrated from format 1
        conclude(result)
    print(f"Report: {write_report(result, run)}")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows cannot take ε
        sys.stdout.reconfigure(errors="replace")
    try:
        app(prog_name="robust-cusp")
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT)
    except OSError as error:
        print(
            f"Error: a file could not be read or written ({first_line(error)}). Free some disk space or fix the "
            "permissions, then repeat the command with the same --out: finished work is kept.",
            file=sys.stderr,
        )
        sys.exit(BAD_INPUT)
    except Exception:  # Python's own status for a crash, 1, would read as a failed gate
        traceback.print_exc()
        sys.exit(CRASHED)
