"""Text that a terminal shows, and does not obey. Names of classes, files and models come from anywhere."""

import re

# Control characters, and those that reverse the direction of the text.
_OBEYED = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """One line, with each such character written as Python would escape it."""
    return _OBEYED.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
