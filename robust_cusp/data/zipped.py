"""A zip of a data folder, unpacked into a temporary one."""

import shutil
import tempfile
import weakref
import zipfile
import zlib
from pathlib import Path, PureWindowsPath

from robust_cusp.data.limits import MAX_ARRAY_BYTES, check_bytes, check_image_count
from robust_cusp.data.scratch import using_temporary_folder
from robust_cusp.errors import InputError, first_line
from robust_cusp.runtime.storage import open_zip


class Unpacked:
    """The folder lasts as long as this object."""

    def __init__(self, path: Path, encoding: str) -> None:
        with using_temporary_folder():
            self.folder = Path(tempfile.mkdtemp(), path.name)
            weakref.finalize(self, shutil.rmtree, self.folder.parent, ignore_errors=True)
            self.folder.mkdir()
        try:
            with using_temporary_folder(), open_zip(path, metadata_encoding=encoding) as archive:
                self._extract(archive, path)
        except UnicodeDecodeError as error:
            raise InputError(
                f"The file names in {path} are not in {encoding.removesuffix('-sig')}. Give their encoding, such as "
                "--encoding cp437, or unpack it yourself."
            ) from error
        except InputError:
            raise
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError) as error:
            raise InputError(f"{path} cannot be unpacked ({first_line(error)}). Unpack it yourself.") from error

    def _extract(self, archive: zipfile.ZipFile, path: Path) -> None:
        # zipfile makes no links, and stops reading a member at the size that it declares.
        members = archive.infolist()
        check_image_count(len(members), str(path))
        check_bytes(sum(member.file_size for member in members), MAX_ARRAY_BYTES, f"Unpacking {path}")
        names = [PureWindowsPath(member.filename) for member in members]
        for name in (name for name in names if name.anchor or ".." in name.parts):
            raise InputError(f"{path} holds {name.as_posix()!r}, which lies outside it. Zip the folder again.")
        for member, name in zip(members, names, strict=True):
            if not member.filename.endswith(("/", "\\")):
                (target := self.folder.joinpath(*name.parts)).parent.mkdir(parents=True, exist_ok=True)
                with archive.open(member) as source, target.open("xb") as copy:
                    shutil.copyfileobj(source, copy)
