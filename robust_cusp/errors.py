"""The exceptions that users are meant to see, and help in wording them."""

import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from types import FrameType

_MISTAKES = (AssertionError, AttributeError, IndexError, ModuleNotFoundError, NameError, TypeError, ValueError)


class InputError(ValueError):
    """Bad input. The message names the cause and the cure; the command line prints it and exits with status 2."""


class CallFailed(InputError):
    """One call to a function that stands for a model gave no answer."""

    @property
    def may_be_transient(self) -> bool:
        """It is no evident mistake in the code, or in the form of the images."""
        cause = self.__cause__
        is_about_form = any(word in str(cause) for word in ("shape", "size", "channel"))
        return cause is not None and type(cause) not in _MISTAKES and not is_about_form


class UnreadableAnswer(CallFailed):
    """It took the images, but gave neither scores nor labels."""


class ServiceStopped(InputError):
    """The run can go on once the black box answers again."""

    folder: Path | None = None
    """Where its answers are kept."""

    def __str__(self) -> str:
        if self.folder is None:
            return f"{super().__str__()} A run with --out keeps its answers, and can go on later."
        return f"{super().__str__()} Its answers so far are kept: repeat the command with --out {self.folder} to go on."


def unknown_name(kind: str, name: str, known: Iterable[str]) -> InputError:
    choices = list(known)
    closest = get_close_matches(name.lower(), choices, n=1)
    hint = f" Did you mean {closest[0]!r}?" if closest else ""
    return InputError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}.")


@contextmanager
def exits_refused(*others: type[Exception]) -> Iterator[None]:
    """`sys.exit()` in a user's code would end the run with a status of its choosing, such as that of a pass."""
    exits: tuple[type[BaseException], ...] = (SystemExit, *others)
    try:
        yield
    except exits as error:
        if isinstance(error.__context__, BrokenPipeError):  # how rich answers a closed pipe
            raise
        where = traceback.extract_tb(error.__traceback__)[-1]
        raise InputError(
            f"{where.filename}, line {where.lineno}, called exit ({first_line(error)}) "
            "before the run had ended, so there is no result. Take that call out of the model, score or data."
        ) from error


def first_line(error: BaseException) -> str:
    """A library's exception, short enough to quote inside one of our messages."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:200]}" if lines else type(error).__name__


def place_of(error: Exception) -> str:
    """The last line of the user's own code on the way to the error."""
    return f", in {line}" if (line := users_line(traceback.walk_tb(error.__traceback__))) else ""


def users_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The innermost that is neither ours nor torch's. The frames come outermost first."""
    line = ""
    for frame, number in frames:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if (
            package not in ("robust_cusp", "torch", "torchvision", *sys.stdlib_module_names)
            and frame.f_code.co_filename[0] != "<"
        ):
            line = f"{Path(frame.f_code.co_filename).name}, line {number}"
    return line
