"""Which of a model's outputs a class name means."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from robust_cusp.errors import InputError


def plain_name(name: str) -> str:
    """The same for `CAT` and `cat`, and for both Unicode forms of an accent. `A` and `a` stay two letters."""
    name = " ".join(unicodedata.normalize("NFKC", name).split())
    return name if len(name) == 1 else name.casefold()


class OutputNames:
    """An output goes by its whole name, or else by the part before a comma, as `tench, Tinca tinca` does."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._near: dict[str, list[int]] = defaultdict(list)
        for output, name in enumerate(names):
            for form in {plain_name(name), plain_name(_first_part(name))}:
                self._near[form].append(output)

    def possible(self, name: str) -> list[int]:
        """Every output that goes by this name, in any spelling."""
        return self._near.get(plain_name(name), [])

    def meant(self, name: str) -> list[int]:
        """Those that match it best. More than one means that the name is ambiguous."""
        possible = self.possible(name)
        exact = [output for output in possible if self.names[output] == name]
        # `Cardigan` is as close to `cardigan` as to `Cardigan, Cardigan Welsh corgi`, and ImageNet has both.
        close = [
            output
            for output in possible
            if plain_name(self.names[output]) == plain_name(name) or _first_part(self.names[output]) == name
        ]
        return exact or close or possible

    def matched(self, names: Iterable[str]) -> dict[str, int]:
        """For those of the names that an output has. An ambiguous one is refused."""
        found = {name: outputs for name in names if (outputs := self.meant(name))}
        for name, outputs in found.items():
            if len(outputs) > 1:
                choices = " or ".join(f"{output} ({self.names[output]!r})" for output in outputs[:8])
                raise InputError(
                    f"The data's class {name!r} could be the model's output {choices}. Give it a name that only one "
                    "of them has, in the data and if need be in --classes."
                )
        return {name: outputs[0] for name, outputs in found.items()}

    def renumbered(self, names: Mapping[int, str]) -> dict[int, int]:
        """For labels that have both a number and a name: the output of each. A number settles a name that is unknown
        or ambiguous, or that the data gives to several classes."""
        uses = Counter(names.values())
        moved = {
            label: name
            for label, name in names.items()
            if self.possible(name) and label not in (self.meant(name) if uses[name] == 1 else self.possible(name))
        }
        found = self.matched(moved.values())
        outputs = {label: found[name] if label in moved else label for label, name in names.items()}
        unknown = [name for name in names.values() if not self.possible(name)]
        if moved and (unknown or len(set(outputs.values())) < len(outputs)):
            label, name = next(iter(moved.items()))
            other = f"the model has no class called {unknown[0]!r}" if unknown else "two classes match one output"
            raise InputError(
                f"The data's class {name!r} has the number {label}, but is the model's output {found[name]}, and "
                f"{other}. Name the classes as the model does, or list them in the order of its outputs with --classes."
            )
        return outputs


def _first_part(name: str) -> str:
    return re.split(r",(?!\d)", name)[0].strip()  # the comma in 1,5 mm parts nothing
