"""A linear map in place of a part that has no gradient (BPDA; Athalye et al., "Obfuscated Gradients")."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from robust_cusp.models.views.repairs.placement import best_placement, placed

_MOST_COLOURS = 4
_AS_GOOD, _NEGLIGIBLE = 0.01, 1e-6
_KERNEL, _CLEARLY_LESS, _MOST_FITTED_VALUES = 5, 0.8, 200_000


@dataclass(frozen=True)
class Bridge:
    source: int
    """Which of the earlier values it starts from."""
    channels_last: bool
    placement: Tensor | None
    """Where in its source a picture is taken from; None if it shows the whole as it is."""
    kernels: Tensor
    """Between pictures, from nearby colours to each colour; otherwise a single factor."""
    offsets: Tensor
    unexplained: float
    """The share of the target's variance."""

    def __call__(self, sources: Sequence[Tensor], target: Tensor) -> Tensor:
        target = _laid_out(target, self.channels_last)
        maps = _padded(_as_maps(sources[self.source], target, self.placement), self.kernels.shape[-1])
        made = functional.conv2d(maps, self.kernels, self.offsets).reshape(target.shape)
        return made.movedim(1, -1) if self.channels_last else made


def best_bridge(sources: Sequence[Tensor], target: Tensor, most_unexplained: float) -> Bridge | None:
    """Of equally good sources, the first."""
    layouts = (False, True) if target.ndim == 4 else (False,)
    tried = (_fitted(sources, number, target, last) for number in range(len(sources)) for last in layouts)
    if not (bridges := [bridge for bridge in tried if bridge]):
        return None
    least = min(bridge.unexplained for bridge in bridges)
    best = next(bridge for bridge in bridges if bridge.unexplained <= least + _AS_GOOD)

    between_pictures = [
        bridge
        for bridge in (best, *bridges)
        if is_picture(sources[bridge.source]) and is_picture(_laid_out(target, bridge.channels_last))
    ]
    if best.unexplained > _NEGLIGIBLE and between_pictures:
        best = _better(best, _with_filter(between_pictures[0], sources, target))
    return best if best.unexplained < most_unexplained else None


def _with_filter(bridge: Bridge, sources: Sequence[Tensor], target: Tensor) -> Bridge:
    """Filters and codecs mix neighbours, and crops and turns move them. Each is fitted only if it explains more."""

    def filtered(placement: Tensor | None) -> Bridge:
        plain, wide = (
            _fitted(sources, bridge.source, target, bridge.channels_last, placement, side) for side in (1, _KERNEL)
        )
        return _better(plain or bridge, wide)

    in_place = filtered(None)
    if bridge.unexplained <= _AS_GOOD or in_place.unexplained <= _NEGLIGIBLE:
        return in_place
    return _better(in_place, filtered(best_placement(sources[bridge.source], _laid_out(target, bridge.channels_last))))


def _better(simple: Bridge, other: Bridge | None) -> Bridge:
    return other if other and other.unexplained < _CLEARLY_LESS * simple.unexplained else simple


def _laid_out(target: Tensor, channels_last: bool) -> Tensor:
    return target.movedim(-1, 1) if channels_last else target


def is_picture(values: Tensor) -> bool:
    return values.ndim == 4 and values.shape[1] <= _MOST_COLOURS


def _fitted(
    sources: Sequence[Tensor],
    number: int,
    target: Tensor,
    channels_last: bool,
    placement: Tensor | None = None,
    side: int = 1,
) -> Bridge | None:
    source, target = sources[number].detach(), _laid_out(target, channels_last)
    pictures = is_picture(source) and is_picture(target)
    fits = pictures or (source.numel() == target.numel() and placement is None and side == 1)
    if not (fits and source.isfinite().all() and target.isfinite().all()):
        return None
    maps, stride = _as_maps(source, target, placement), math.ceil(math.sqrt(target.numel() / _MOST_FITTED_VALUES)) | 1
    wanted = target if pictures else target.reshape(maps.shape)
    given, wanted = (
        functional.unfold(_padded(values, size), size, stride=stride).mT.flatten(0, 1).cpu().double()
        for values, size in ((maps, side), (wanted, 1))
    )
    given = functional.pad(given, (0, 1), value=1.0)
    weights = torch.linalg.lstsq(given, wanted, rcond=1e-6, driver="gelsd").solution
    unexplained = float((given @ weights - wanted).square().mean() / wanted.var(dim=0).mean())
    weights = weights.float().to(target.device)
    if not math.isfinite(unexplained):
        return None
    return Bridge(
        number, channels_last, placement, weights[:-1].T.unflatten(1, (-1, side, side)), weights[-1], unexplained
    )


def _as_maps(source: Tensor, target: Tensor, placement: Tensor | None) -> Tensor:
    source = source.to(target.device)
    if not (is_picture(source) and is_picture(target)):
        return source.reshape(len(target), 1, 1, -1)
    if placement is not None:
        return placed(source, placement, target.shape[2:])
    same = source.shape[2:] == target.shape[2:]
    return source if same else functional.interpolate(source, target.shape[2:], mode="bilinear", antialias=True)


def _padded(maps: Tensor, side: int) -> Tensor:
    return functional.pad(maps, [side // 2] * 4, mode="replicate")
