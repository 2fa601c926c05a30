"""What every run does around its own work: pick a device, join the other processes, claim a folder, write it."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from robust_cusp import __version__
from robust_cusp.config.options import Options, flag_of
from robust_cusp.config.values import function_name
from robust_cusp.evaluation.results import Sweep
from robust_cusp.evaluation.runs import Finished, RunFolder, claimed
from robust_cusp.report import terminal
from robust_cusp.report.page import write_report
from robust_cusp.runtime.context import NoJournal, Runtime
from robust_cusp.runtime.devices import choose_device
from robust_cusp.runtime.processes import SOLO, joined_group
from robust_cusp.runtime.progress import silent
from robust_cusp.runtime.storage import atomically
from robust_cusp.training.store import ModelStore

# These change how long a run takes or where it goes, not what it finds.
_NOT_PART_OF_A_RUN = ("out", "batch_size", "device", "trust_model", "points", "progress")


@dataclass(frozen=True)
class Run:
    runtime: Runtime
    folder: RunFolder | None
    """None in every process but the main one, and from Python without `out`."""
    finished: bool
    """The folder already holds this very run."""
    say: Callable[[str], None]
    began: float = field(default_factory=time.monotonic)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began

    @property
    def store(self) -> ModelStore:
        return ModelStore(self.runtime.device, self.runtime.progress, self.runtime.group)


@contextmanager
def started(kind: str, options: Options, inputs: Callable[[], dict[str, Any]], command: str | None) -> Iterator[Run]:
    """`inputs` gives whatever decides the results beside the options, such as hashes of files.

    `command` is the command line, if the run came from there. Only then is the process ours, to join to others, and
    only then does a run write a folder and show its progress unasked.
    """
    with ExitStack() as stack:
        if command:
            group, device = stack.enter_context(joined_group(options.device))
        else:
            group, device = SOLO, choose_device(options.device)
        shown = group.is_main and bool(command or options.progress)
        say: Callable[[str], None] = terminal.say if shown else lambda message: None
        folders: list[RunFolder] = []

        def claim() -> bool:
            machine = {"device": device.type, "processes": group.size, "version": __version__}
            identity = {"command": kind, "--seed": 0} | _described(options) | inputs() | machine
            out = Path(options.out).expanduser() if options.out else None
            folders.append(stack.enter_context(claimed(out, kind, identity)))
            if folders[0].finished:
                say(f"{folders[0].path} holds a finished run with these settings.")
            elif not options.out:
                say(f"Writing to {folders[0].path}. If the run is interrupted, give that as --out to resume it.")
            return folders[0].finished

        finished = bool(command or options.out) and group.from_main(claim)
        progress = stack.enter_context(terminal.progress_bars()) if shown else silent
        folder = folders[0] if folders else None
        yield Run(Runtime(device, options.batch_size, group, progress, folder or NoJournal()), folder, finished, say)


def _described(options: Options) -> dict[str, Any]:
    """A Python object goes by its name here, and by a hash among the inputs."""
    given = {name: value for name, value in options.given().items() if name not in _NOT_PART_OF_A_RUN}
    given |= {name: list(given[name].items()) for name in ("attacks", "scores") if name in given}
    given |= {name: "from Python" for name in ("data", "replay", "mask") if not isinstance(given.get(name, ""), str)}
    return {flag_of(name): json.loads(json.dumps(value, default=function_name)) for name, value in given.items()}


def publish(result: Finished, folder: RunFolder, files: Mapping[str, bytes] | None = None) -> None:
    """`files` are further results, by name."""
    for name, content in (files or {}).items():
        with atomically(folder.path / name) as draft:
            draft.write_bytes(content)
    folder.write_results(result)
    write_report(result, folder.path)
    if isinstance(result, Sweep) and result.settings.save_images:
        folder.keep_images(result)
    folder.finish(result.record, *(files or ()))
