"""Run folders: claiming one, keeping finished work in it as the run goes, and writing and reading the results."""

import hashlib
import itertools
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
from filelock import FileLock, Timeout

from robust_cusp.errors import InputError, ServiceStopped, first_line
from robust_cusp.evaluation.migrations import counted_eps_in_format_4, from_format_1, from_format_4
from robust_cusp.evaluation.records import (
    FORMAT_VERSION,
    ComparisonRecord,
    RunRecord,
    StudyRecord,
    SuiteRecord,
    SweepRecord,
)
from robust_cusp.evaluation.results import Comparison, Study, Sweep
from robust_cusp.evaluation.saved_images import ImageFolder, image_index
from robust_cusp.evaluation.seeds import SeedSweep
from robust_cusp.evaluation.suites import Suite
from robust_cusp.runtime.storage import append_entry, digest_of, read_entries, read_sealed, write_json, write_sealed

Finished = Sweep | Study | Comparison | Suite
_UNFINISHED = ".unfinished"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


class RunFolder:
    """A folder that this process alone writes to. Until the run ends, finished work waits inside it."""

    def __init__(self, path: Path, identity: dict[str, Any]) -> None:
        self.path, self.identity = path, identity
        self.unfinished = path / _UNFINISHED

    @property
    def finished(self) -> bool:
        return (self.path / "run.json").exists()

    def load(self, key: str) -> bytes | None:
        return read_sealed(self.unfinished / f"{key}.piece")

    def store(self, key: str, content: bytes) -> None:
        write_sealed(self.unfinished / f"{key}.piece", content)

    def entries(self, key: str) -> list[bytes]:
        return read_entries(self.unfinished / f"{key}.log")

    def append(self, key: str, content: bytes) -> None:
        append_entry(self.unfinished / f"{key}.log", content)

    @property
    def has_answers(self) -> bool:
        """Of a black box."""
        return any(self.unfinished.glob("*_setup.log"))

    @property
    def has_attacked(self) -> bool:
        """A chunk has been begun or finished, or results have been written."""
        return any(self.unfinished.glob("*-*.piece")) or list(self.path.iterdir()) != [self.unfinished]

    def write_tables(self, result: Finished) -> None:
        for name, table in result.tables().items():
            write_csv(table, self.path / f"{name}.csv")

    def set_aside_changed(self) -> list[str]:
        """The files that are derived from the samples, and are no longer as they were written."""
        files = {self.path / name: checksum for name, checksum in read_record(self.path)["derived_files"].items()}
        changed = [file for file, checksum in files.items() if not file.exists() or _checksum(file) != checksum]
        for file in filter(Path.exists, changed):
            file.replace(f"{file}.changed")
        return [file.name for file in changed]

    def write_results(self, result: Finished) -> None:
        self.write_tables(result)
        if not isinstance(result, Suite):
            _write_arrays(self.path / "gallery.npz", result.gallery)
        if isinstance(result, Sweep):
            _write_arrays(self.path / "probes.npz", result.probes)
            result.samples.to_parquet(self.path / "samples.parquet", index=False, compression="zstd")
            if result.settings.review:
                evidence = self.path / "evidence"
                evidence.mkdir(exist_ok=True)
                for row in result.evidence:
                    (evidence / row.file).write_bytes(row.png)
                write_csv(result.evidence_index, evidence / "index.csv")

    def keep_images(self, sweep: Sweep) -> None:
        """Those that were written as the sweep went."""
        assert sweep.images is not None
        shutil.rmtree(target := self.path / "images", ignore_errors=True)
        (shutil.move if sweep.images.path.is_relative_to(self.unfinished) else shutil.copytree)(
            sweep.images.path, target
        )
        write_csv(image_index(sweep.samples), target / "index.csv")
        sweep.images = ImageFolder(target) if not sweep.images.path.exists() else sweep.images

    def require_whole_images(self) -> None:
        if self._image_hashes() != read_record(self.path)["images"]:
            raise _damaged(self.path, "images/ is not as it was written")

    def _image_hashes(self) -> str:
        return digest_of([_checksum(file) for file in sorted(self.path.glob("images/**/*.npy"))])

    def finish(self, record: RunRecord, *more_files: str) -> None:
        """`run.json` is written last: a folder that has it is whole."""
        files = {name: _checksum(self.path / name) for name in (*_sources(record), *more_files)}
        texts = (file for pattern in ("*.csv", "*.md", "*.html", "*.xml") for file in sorted(self.path.glob(pattern)))
        derived = {file.name: _checksum(file) for file in texts if file.name not in files}
        sealed = {"identity": self.identity, "files": files, "derived_files": derived, "images": self._image_hashes()}
        whole = json.loads(json.dumps(record.model_dump() | sealed))
        write_json(self.path / "run.json", whole | {"sha256": digest_of(whole)})


def _sources(record: RunRecord) -> list[str]:
    """The files from which a run's results are read back."""
    if isinstance(record, StudyRecord | ComparisonRecord):
        return ["gallery.npz", *(f"{name}.csv" for name in record.tables)]
    if isinstance(record, SuiteRecord):
        return [f"{name}/run.json" for name in record.threats]
    return ["gallery.npz", "samples.parquet", "probes.npz"] if isinstance(record, SweepRecord) else []


def _checksum(path: Path) -> str:
    if path.suffix in (".csv", ".md", ".html", ".xml", ".json"):  # git may change a text file's line ends
        return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    np.savez_compressed(path, **arrays)


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as file, np.load(file) as archive:
        return dict(archive)


@contextmanager
def claimed(out: Path | None, kind: str, identity: dict[str, Any]) -> Iterator[RunFolder]:
    """A new or empty folder, or one that holds this very run. `identity` is all that decides the run's results."""
    identity = json.loads(json.dumps(identity))
    existed = out is not None and out.exists()
    try:
        folder = RunFolder(out or _fresh_folder(kind), identity)
        if folder.finished:
            _require_same(folder, read_record(folder.path).get("identity", {}))
        elif existed and not folder.unfinished.exists() and any(folder.path.iterdir()):
            raise InputError(f"{folder.path} already holds files, and a run never overwrites any. Give a new --out.")
        folder.unfinished.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.unfinished / "lock", timeout=0)
        lock.acquire()
    except Timeout as error:
        raise InputError(f"Another run is writing to {out}. Wait for it, or give another --out.") from error
    except OSError as error:
        raise InputError(f"Cannot write to {out or 'reports'} ({first_line(error)}). Give another --out.") from error
    worthless = False
    try:
        started = folder.unfinished / "identity"
        if folder.finished:  # perhaps by another process, since the look above
            _require_same(folder, read_record(folder.path).get("identity", {}))
        elif stored := read_sealed(started):
            _require_same(folder, json.loads(stored))
        elif (folder.unfinished / "identity.json").exists() or (
            started.exists() and len(list(folder.path.iterdir())) > 1
        ):
            raise InputError(
                f"{folder.path} holds an unfinished run that cannot be resumed: it is damaged, or of an earlier "
                "release. Give a new --out."
            )
        else:  # nothing says which run any pieces are of
            for piece in (*folder.unfinished.glob("*.piece"), *folder.unfinished.glob("*.log")):
                piece.unlink()
            write_sealed(started, json.dumps(identity).encode())
        for draft in folder.path.glob(".draft-*"):
            shutil.rmtree(draft) if draft.is_dir() else draft.unlink()
        had_answers = folder.has_answers
        try:
            yield folder
        except (InputError, SystemExit) as error:
            # After bad input the folder makes way for the mended command. A client may exit when its service does.
            is_outage = isinstance(error, ServiceStopped | SystemExit)
            worthless = not (had_answers or folder.has_attacked or (is_outage and folder.has_answers))
            if isinstance(error, ServiceStopped) and not worthless:
                error.folder = folder.path
            raise
    finally:
        if worthless or folder.finished:
            shutil.rmtree(folder.unfinished, ignore_errors=True)
        lock.release()
        if worthless and not existed:
            with suppress(OSError):
                folder.path.rmdir()


def _fresh_folder(kind: str) -> Path:
    Path("reports").mkdir(exist_ok=True)
    name = f"{kind}-{datetime.now():%Y%m%d-%H%M%S}"
    for suffix in itertools.chain([""], (f"-{count}" for count in itertools.count(2))):
        with suppress(FileExistsError):
            (path := Path("reports", name + suffix)).mkdir()
            break
    return path


def _require_same(folder: RunFolder, stored: dict[str, Any]) -> None:
    differences = [
        f"{key} was {str(stored.get(key))[:70]} and is now {str(folder.identity.get(key))[:70]}"
        for key in {**stored, **folder.identity}
        if stored.get(key) != folder.identity.get(key)
    ]
    if differences:
        raise InputError(
            f"{folder.path} already holds another run, which is never overwritten: {'; '.join(differences[:3])}. "
            "Give a new --out, or the same settings to resume."
        )


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """A spreadsheet would run text such as =1+1 as a formula; a leading apostrophe keeps it text."""

    def as_text(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value

    words = table.select_dtypes(exclude=["number", "bool"]).columns
    table.assign(**{name: table[name].astype(object).map(as_text) for name in words}).to_csv(
        path, index=False, lineterminator="\n"
    )


def _read_csv(path: Path) -> pd.DataFrame:
    names = dict.fromkeys(["class_name", "model", "old_model", "source_file", "label_name", "new_prediction"], str)
    table = pd.read_csv(path, keep_default_na=False, na_values=[""], dtype=names)
    return table.map(lambda value: value.removeprefix("'") if isinstance(value, str) else value)


def read_record(folder: Path) -> dict[str, Any]:
    try:
        record = json.loads((folder / "run.json").read_text(encoding="utf-8-sig"))
        newer = record["format_version"] > FORMAT_VERSION
    except (OSError, ValueError, KeyError, TypeError) as error:
        cure = (
            "Repeat its command to finish it." if (folder / _UNFINISHED).exists() else "Give a folder that a run wrote."
        )
        raise InputError(f"{folder} has no readable run.json ({first_line(error)}). {cure}") from error
    if newer:
        raise InputError(f"{folder} was written by a newer robust-cusp. Upgrade robust-cusp to open it.")
    if record["format_version"] != 1 or "sha256" in record:
        checksum = record.pop("sha256", None)
        if checksum != digest_of(record):
            raise _damaged(folder, "run.json is not as it was written")
    return record


def _damaged(folder: Path, cause: str) -> InputError:
    return InputError(
        f"{folder} is not a whole attack, review or experiment run ({cause}). Restore it, or repeat the run with a "
        "new --out."
    )


def read_run(folder: Path) -> Finished:
    record = read_record(folder)
    if record.get("kind") == "train":
        raise InputError(f"{folder} holds trained models, not results. Attack one with --model {folder}/METHOD.")
    try:
        for name, checksum in record.get("files", {}).items():
            if _checksum(folder / name) != checksum:
                raise ValueError(f"{name} is not as it was written")
        record = from_format_4(record) if record["format_version"] <= 4 else record
        if record["kind"] == "suite":
            sweeps = [cast(Sweep, read_run(folder / name)) for name in record["threats"]]
            if record["format_version"] == 4:
                record["counted_eps"] = list(map(counted_eps_in_format_4, sweeps))
            return Suite(SuiteRecord(**record), sweeps)
        gallery = _read_arrays(folder / "gallery.npz")
        if "tables" in record:
            tables = {name: _read_csv(folder / f"{name}.csv") for name in record["tables"]}
            if record["kind"] == "compare":
                return Comparison(ComparisonRecord(**record), tables)
            return Study(StudyRecord(**record), tables, gallery)
        samples = pd.read_parquet(folder / "samples.parquet")
        if record["format_version"] == 1:
            return from_format_1(record, samples, gallery, folder)
        images = ImageFolder(folder / "images") if (folder / "images").exists() else None
        kind = SeedSweep if record.get("models_by_seed") else Sweep
        return kind(SweepRecord(**record), samples, gallery, [], _read_arrays(folder / "probes.npz"), images)
    except Exception as error:  # without checksums, as in format 1, damage can raise nearly anything
        raise _damaged(folder, first_line(error)) from error
