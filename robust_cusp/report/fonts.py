"""Fonts for users' names, in whatever script."""

from collections.abc import Iterable
from functools import cache

from matplotlib import font_manager

HOUSE_FONT = "DejaVu Sans"


@cache
def _family_with(character: str) -> str | None:
    """An installed one that has it. The Last Resort font has a box for everything."""
    upright = (font for font in font_manager.fontManager.ttflist if (font.style, font.weight) == ("normal", 400))
    fonts = sorted(upright, key=lambda font: (font.name != HOUSE_FONT, font.name))
    families = dict.fromkeys(font.name for font in fonts if not font.name.startswith("Last Resort"))
    return next((family for family in families if ord(character) in _characters(family)), None)


@cache
def _characters(family: str) -> frozenset[int]:
    try:
        file = font_manager.findfont(font_manager.FontProperties(family=[family]), fallback_to_default=False)
        font = font_manager.get_font(file)
        return frozenset(font.get_charmap() if font.scalable else ())
    except (ValueError, RuntimeError, OSError):  # listed once, but since removed
        return frozenset()


def can_draw(words: str) -> bool:
    return all(_family_with(character) for character in words if not character.isspace())


def families_for(names: Iterable[str]) -> list[str]:
    needed = (_family_with(character) for character in sorted(set("".join(names))) if not character.isspace())
    return list(dict.fromkeys([HOUSE_FONT, *filter(None, needed)]))
