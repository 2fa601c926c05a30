"""What every long command does around its own work: pick a device, join the team, claim a folder, write the results."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from robust_cusp import __version__
from robust_cusp.config.options import Options
from robust_cusp.evaluation.engine.chunk_results import NoJournal
from robust_cusp.evaluation.engine.sweep import Runtime
from robust_cusp.evaluation.results import Study, Sweep
from robust_cusp.evaluation.runs import RunFolder, claimed
from robust_cusp.report import terminal
from robust_cusp.report.page import write_report
from robust_cusp.runtime.devices import choose_device, keep_freed_memory
from robust_cusp.runtime.processes import joined_group
from robust_cusp.runtime.progress import silent
from robust_cusp.training.adversarial import perturb
from robust_cusp.training.store import ModelStore

# These change how long a run takes or where it goes, not what it finds.
_NOT_PART_OF_A_RUN = ("out", "batch_size", "device", "trust_model", "eps", "points")


@dataclass(frozen=True)
class Workspace:
    runtime: Runtime
    store: ModelStore
    folder: RunFolder | None
    """None in every process but the leader."""
    finished: bool
    """The folder already holds this very run."""

    def publish(self, result: Sweep | Study) -> None:
        assert self.folder is not None
        result.record["command"] = _command()
        self.folder.write_results(result)
        write_report(result, self.folder.path)
        self.folder.finish(result.record)


def _command() -> str:
    """Without --out, since a folder is never used twice."""
    words = sys.argv[1:]
    kept = [
        word for word, before in zip(words, ["", *words], strict=False) if "--out" not in (word.split("=")[0], before)
    ]
    return shlex.join(["robust-cusp", *kept])


@contextmanager
def workspace(kind: str, options: Options, inputs: dict[str, Any]) -> Iterator[Workspace]:
    """`inputs` is whatever decides the results beside the options: resolved epsilons, and hashes of files."""
    keep_freed_memory()
    with ExitStack() as stack:
        group, device = stack.enter_context(joined_group(choose_device(options.get("device", "auto"))))
        identity = {"command": kind} | {
            f"--{name.replace('_', '-')}": value for name, value in options.items() if name not in _NOT_PART_OF_A_RUN
        }
        identity = (
            {"--seed": 0} | identity | inputs | {"device": device.type, "processes": group.size, "version": __version__}
        )
        folders: list[RunFolder] = []

        def claim() -> bool:
            out = Path(options["out"]).expanduser() if "out" in options else None
            folders.append(stack.enter_context(claimed(out, kind, identity)))
            if folders[0].finished:
                terminal.say(f"{folders[0].path} holds a finished run with these settings.")
            elif out is None:
                terminal.say(
                    f"Writing to {folders[0].path}. If the run is interrupted, give that as --out to resume it."
                )
            return folders[0].finished

        finished = group.from_main(claim)
        progress = stack.enter_context(terminal.progress_bars()) if group.is_main else silent
        runtime = Runtime(device, options.get("batch_size"), group, progress, folders[0] if folders else NoJournal())
        yield Workspace(
            runtime, ModelStore(device, perturb, progress, group), folders[0] if folders else None, finished
        )
