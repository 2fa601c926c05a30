"""Temporary files, into which data is unpacked so that it need not stay in memory."""

import errno
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from robust_cusp.errors import InputError, first_line

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def using_temporary_folder() -> Iterator[None]:
    """So that a lack of room is not taken for a fault in the data."""
    cure = "Free some space there, or set TMPDIR to a folder on a larger disk."
    try:
        folder = tempfile.gettempdir()
    except FileNotFoundError as error:
        raise InputError(f"No temporary folder can be written to ({first_line(error)}). {cure}") from error
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise InputError(f"The temporary folder {folder} has no room left ({error.strerror}). {cure}") from error


class ScratchFile:
    """It lasts as long as this object."""

    def __init__(self) -> None:
        with using_temporary_folder():
            self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, _discard, self.file)

    def write(self, content: bytes) -> int:
        with using_temporary_folder():
            length = self.file.write(content)
            self.file.flush()
        return length


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # closing tries once more to write what had no room
        file.close()
