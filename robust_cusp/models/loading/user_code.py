"""Functions named as FILE.py:FUNCTION or MODULE:FUNCTION. Importing them runs the user's code."""

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from robust_cusp.errors import InputError, first_line, unknown_name


def import_function(spec: str) -> tuple[Callable[..., Any], str]:
    """The function, and a hash of the file that holds it."""
    where, _, name = spec.rpartition(":")
    path = Path(where).expanduser()
    if where.endswith(".py") and not path.is_file():
        raise InputError(f"The file {where} does not exist. Check the path, which starts from the current folder.")
    try:
        module = _import_file(path.resolve()) if where.endswith(".py") else _import_module(where)
    except (Exception, SystemExit) as error:
        raise InputError(
            f"Importing {where} failed ({first_line(error)}). Check that it imports in plain Python."
        ) from error
    function = getattr(module, name, None)
    if not callable(function):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise unknown_name(f"function in {where}", name, own)
    source = getattr(module, "__file__", None)
    return function, hashlib.sha256(Path(source).read_bytes() if source else b"").hexdigest()


def _import_file(path: Path) -> ModuleType:
    name = f"_robust_cusp_user_{hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:12]}"
    if name not in sys.modules:
        _make_importable(path.parent)
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _import_module(name: str) -> ModuleType:
    _make_importable(Path.cwd())
    return importlib.import_module(name)


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
