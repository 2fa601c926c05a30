"""Where cached files live, and how a file is written so that a crash never leaves half of it."""

import hashlib
import json
import os
import shutil
import struct
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from robust_cusp.errors import InputError

CACHE_VARIABLE = "ROBUST_CUSP_CACHE"
_LENGTH_AND_CHECKSUM = struct.Struct("<II")


def cache_folder() -> Path:
    return Path(os.environ.get(CACHE_VARIABLE) or user_cache_path("robust-cusp"))


@contextmanager
def atomically(target: Path) -> Iterator[Path]:
    """Yield a path at which to build a file or a folder; it becomes `target` only if the block succeeds."""
    draft = target.with_name(f".draft-{uuid.uuid4().hex[:8]}-{target.name}")
    try:
        yield draft
        for file in sorted(draft.rglob("*")) if draft.is_dir() else [draft]:
            if file.is_file():
                with file.open("r+b") as handle:
                    os.fsync(handle.fileno())
        draft.replace(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        draft.unlink(missing_ok=True)


def write_sealed(path: Path, content: bytes) -> None:
    """For work that can be done again: with its checksum in front."""
    with atomically(path) as draft:
        draft.write_bytes(hashlib.sha256(content).digest() + content)


def read_sealed(path: Path) -> bytes | None:
    """None if the file is absent or damaged."""
    stored, length = path.read_bytes() if path.exists() else b"", hashlib.sha256().digest_size
    checksum, content = stored[:length], stored[length:]
    return content if hashlib.sha256(content).digest() == checksum else None


def append_entry(path: Path, content: bytes) -> None:
    """Once this returns, the entry outlives the process, however that ends."""
    with path.open("ab") as file:
        file.write(_LENGTH_AND_CHECKSUM.pack(len(content), zlib.crc32(content)) + content)


def read_entries(path: Path) -> list[bytes]:
    """Those up to the first that is damaged. The rest is cut off, so that new ones can follow."""
    stored = path.read_bytes() if path.exists() else b""
    entries, end = [], 0
    while (start := end + _LENGTH_AND_CHECKSUM.size) <= len(stored):
        length, checksum = _LENGTH_AND_CHECKSUM.unpack_from(stored, end)
        if not length or zlib.crc32(content := stored[start : start + length]) != checksum:
            break
        entries.append(content)
        end = start + length
    if end < len(stored):
        os.truncate(path, end)
    return entries


def read_text(path: Path, encoding: str) -> str:
    """A file that the user typed or exported."""
    try:
        return path.read_text(encoding=encoding)
    except UnicodeError as error:
        raise InputError(
            f"{path} is not in the encoding {encoding.removesuffix('-sig')}. Save it as UTF-8, or give its encoding: "
            "--encoding cp1252 for Excel's plain CSV, --encoding utf-16 for its Unicode text."
        ) from error


def open_zip(path: Path, **options: Any) -> zipfile.ZipFile:
    """Only with the usual compression: zipfile unpacks the other kinds with no bound on memory."""
    archive = zipfile.ZipFile(path, **options)
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in archive.infolist()):
        archive.close()
        raise InputError(f"{path} is compressed with bzip2, LZMA or the like. Unpack it, or zip it the usual way.")
    return archive


def write_json(path: Path, value: Any) -> None:
    with atomically(path) as draft:
        draft.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def digest_of(value: Any) -> str:
    """A stable hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def derived_seed(*parts: Any) -> int:
    """A seed for one piece of work, so that its draws do not depend on what ran before it."""
    return int(digest_of(parts)[:15], 16)


def with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    """A dataclass's fields as they were before JSON turned their tuples into lists."""
    return {key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()}
