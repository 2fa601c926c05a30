"""The weights in a checkpoint that fit a model, loaded whole or not at all."""

import re
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from robust_cusp.errors import InputError
from robust_cusp.models.loading.checkpoints import Ignored, read_checkpoint

_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)\.")
_ANCHORS, _MOST_ENTRIES = 8, 1_000_000


@dataclass(frozen=True)
class Weights:
    entries: dict[str, Any]
    """Everything in the file, with dots between the keys of nested dicts."""
    holders: dict[str, str]
    """For each entry, the dict that it was in."""
    origin: Path
    key: str | None = None
    """Where the user said that the weights are."""

    def under(self, prefix: str) -> dict[str, Any]:
        return {name.removeprefix(prefix): value for name, value in self.entries.items() if name.startswith(prefix)}


def read_weights(path: Path, key: str | None = None) -> Weights:
    content = read_checkpoint(path)
    found = list(islice(_flattened(content, "", ()), _MOST_ENTRIES))
    if not any(isinstance(value, Tensor) for _, _, value in found):
        if isinstance(content, Ignored) or any(isinstance(value, Ignored) for _, _, value in found):
            raise InputError(
                f"{path} holds its weights, if any, in a pickled object. Loading that could run code, so nothing in it "
                "was run. Save the weights alone: torch.save(model.state_dict(), file)."
            )
        what = f"the keys {list(content)[:6]}" if isinstance(content, Mapping) else f"a {type(content).__name__}"
        raise InputError(f"{path} holds {what}, not a state dict. Save it with torch.save(model.state_dict(), file).")
    if key := key if key is None else key.strip("."):
        tops = sorted(
            {holder.rstrip(".") or name.split(".")[0] for holder, name, value in found if isinstance(value, Tensor)}
        )
        if not (found := [entry for entry in found if entry[1].startswith(f"{key}.")]):
            raise InputError(
                f"{path} has nothing under --weights-key {key}. It has tensors under {', '.join(tops[:8])}."
            )
    return Weights({name: value for _, name, value in found}, {name: holder for holder, name, _ in found}, path, key)


def _flattened(content: Any, prefix: str, above: tuple[int, ...]) -> Iterator[tuple[str, str, Any]]:
    if id(content) in above or len(above) > 32 or not isinstance(content, Mapping | list | tuple):
        return
    for key, value in content.items() if isinstance(content, Mapping) else enumerate(content):
        if isinstance(key, str | int) and (isinstance(content, Mapping) or isinstance(value, Mapping)):
            yield prefix, f"{prefix}{key}", value
            yield from _flattened(value, f"{prefix}{key}.", (*above, id(content)))


@dataclass(frozen=True)
class _Fit:
    prefix: str
    state: dict[str, Any]
    problems: dict[str, list[str]]

    def has_the_values_of(self, other: "_Fit") -> bool:
        pairs = zip(*(tree_leaves([fit.state[name] for name in self.state]) for fit in (self, other)), strict=True)
        return all(torch.equal(mine, theirs) for mine, theirs in pairs if isinstance(mine, Tensor))


def load_weights(module: nn.Module, weights: Weights) -> str:
    """Returns the keys under which they were found, joined by dots."""
    wanted = module.state_dict()
    if not wanted:
        raise InputError(f"The model has no weights, so {weights.origin} cannot be loaded. Leave --weights out.")
    fits = sorted(_fits(wanted, weights), key=lambda fit: (sum(map(len, fit.problems.values())), -len(fit.state)))
    if details := [f"{len(keys)} {what} ({', '.join(keys[:3])})" for what, keys in fits[0].problems.items() if keys]:
        where = f"under {fits[0].prefix.rstrip('.')} " if fits[0].prefix else ""
        raise InputError(
            f"The keys {where}in {weights.origin} do not fit the model: {'; '.join(details)}. Build the model that "
            "was saved."
        )
    whole = [fit for fit in fits if not any(fit.problems.values())]
    whole = [fit for fit in whole if fit.prefix.rstrip(".") == weights.key] or whole
    if not all(fit.has_the_values_of(whole[0]) for fit in whole[1:]):
        raise InputError(
            f"{weights.origin} holds {len(whole)} different sets of weights that fit the model, under "
            f"{', '.join(fit.prefix.rstrip('.') or '.' for fit in whole[:8])}. Pick the one that you ship with "
            "--weights-key."
        )
    for name in (
        name for name, value in whole[0].state.items() if any(isinstance(leaf, Ignored) for leaf in tree_leaves(value))
    ):
        raise InputError(
            f"The model's {name} in {weights.origin} holds an object that only running code could rebuild. Store it as "
            "tensors and plain numbers."
        )
    state: Any = OrderedDict(whole[0].state)
    state._metadata = getattr(wanted, "_metadata", None)  # quantised layers read their keys by it
    try:
        module.load_state_dict(state)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{weights.origin} does not fit the model: {' '.join(str(error).split())[:300]}") from error
    return whole[0].prefix.rstrip(".")


def weights_note(weights: Weights, place: str) -> list[str]:
    """Where they were, and what was passed over that the shipped model might have used."""
    prefix = f"{place}." * bool(place)
    holders = {
        weights.holders[name]
        for name in weights.entries
        if name.startswith(prefix) and isinstance(weights.entries[name], Tensor)
    }
    passed_over = [
        name
        for name, value in weights.entries.items()
        if (not name.startswith(prefix) and isinstance(value, Tensor) and weights.holders[name] in holders)
        or (
            re.search(r"(^|[._])ema($|_)", name, re.IGNORECASE)
            and not f"{name}.".startswith(prefix or "/")
            and not prefix.startswith(name)
        )
    ]
    notes = [f"The weights are those under {place!r} in {weights.origin.name}."] * bool(place)
    return notes + [f"Not loaded from it: {', '.join(passed_over[:4])}{', ...' * bool(passed_over[4:])}."] * bool(
        passed_over
    )


def _fits(wanted: Mapping[str, Any], weights: Weights) -> Iterator[_Fit]:
    """One for each prefix under which some of the model's keys stand. The model's own keys may share a prefix too."""
    own = {_WRAPPERS.sub("", name): name for name in wanted}
    stored = [name for name, value in weights.entries.items() if isinstance(value, Tensor)]
    found = False
    while True:
        anchors = list(own)[:: -(-len(own) // _ANCHORS)]
        prefixes = {
            name[: match.start()]: None
            for pattern in (re.compile(_with_wrappers(anchor)) for anchor in anchors)
            for name in stored
            if (match := pattern.search(name))
        }
        for prefix in prefixes:
            found = True
            yield _fit(wanted, own, weights, prefix, prefixes)
        if len({name.partition(".")[0] for name in own}) > 1 or not all("." in name for name in own) or found:
            break
        own = {name.partition(".")[2]: full for name, full in own.items()}
    if not found:
        yield _fit(wanted, {name: name for name in wanted}, weights, weights.holders[stored[0]] if stored else "", ())


def _with_wrappers(name: str) -> str:
    """A pattern for a key that ends in this name, as DataParallel and torch.compile would write it."""
    return r"(?<![^.])" + r"\.(?:(?:module|_orig_mod)\.)*".join(map(re.escape, name.split("."))) + "$"


def _fit(wanted: Mapping[str, Any], own: dict[str, str], weights: Weights, prefix: str, rivals: Iterable[str]) -> _Fit:
    given = weights.under(prefix)
    # Another whole set may stand among these weights, as `ema.` does. Part of one is a layer that the model lacks.
    inner = tuple(
        other.removeprefix(prefix)
        for other in rivals
        if other != prefix
        and other.startswith(prefix)
        and all(other + name in weights.entries for name in own if not name.endswith("num_batches_tracked"))
    )
    used = {name: own[plain] for name in given if (plain := _WRAPPERS.sub("", name)) in own}
    used |= {name: name for name in given if name in wanted}
    # Old checkpoints lack this counter, and nothing reads it in eval mode.
    state = {name: value for name, value in wanted.items() if name.endswith("num_batches_tracked")}
    state |= {full: given[name] for name, full in sorted(used.items(), key=lambda pair: -len(pair[0]))}
    # A tensor beside the weights is a layer that this model lacks; one in another dict is the optimiser's, say.
    beside = {weights.holders[prefix + name] for name in used} or {prefix}
    extra = [
        name
        for name, value in given.items()
        if name not in used
        and not name.startswith(inner)
        and isinstance(value, Tensor)
        and weights.holders[prefix + name] in beside
    ]
    reshaped = [
        f"{name} is {tuple(getattr(value, 'shape', ()))} in the file but {tuple(wanted[name].shape)} in the model"
        for name, value in state.items()
        if isinstance(wanted[name], Tensor)
        and not nn.parameter.is_lazy(wanted[name])
        and getattr(value, "shape", None) != wanted[name].shape
    ]
    missing = [name for name in wanted if name not in state or getattr(state[name], "is_meta", False)]
    return _Fit(
        prefix, state, {"missing from the file": missing, "not in the model": extra, "of another shape": reshaped}
    )
