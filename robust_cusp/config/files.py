"""Options from a TOML file."""

import tomllib
from pathlib import Path
from typing import Any

from robust_cusp.config.options import options_of
from robust_cusp.errors import InputError, first_line, unknown_name

_MAX_CONFIG_BYTES = 2**20
_DEEPEST = 16
"""Far more levels of lists and tables than any option has, and far fewer than would exhaust Python's stack."""


def read_config(path: Path, command: str) -> dict[str, Any]:
    too_deep = InputError(f"{path} nests lists or tables more than {_DEEPEST} deep, which no option does. Flatten it.")
    try:
        if path.stat().st_size > _MAX_CONFIG_BYTES:
            raise InputError(f"{path} is over 1 MiB, too large to be a file of options. Check the path.")
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except InputError:
        raise
    except RecursionError as error:
        raise too_deep from error
    except (OSError, ValueError) as error:
        raise InputError(
            f'{path} cannot be read ({first_line(error)}). Give a UTF-8 TOML file with lines such as eps = "8/255".'
        ) from error
    if _is_deeper(content, _DEEPEST):
        raise too_deep
    known = [name.replace("_", "-") for name in options_of(command) if name not in ("config", "trust_model")]
    for key in content:
        if key.replace("_", "-") not in known:
            raise unknown_name(f"option of '{command}' in {path}:", key, known)
    return {key.replace("-", "_"): value for key, value in content.items()}


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    members = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper(member, levels - 1) for member in members)
