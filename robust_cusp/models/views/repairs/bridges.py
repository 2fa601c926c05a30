"""A linear map in place of a part that has no gradient (BPDA; Athalye et al., "Obfuscated Gradients")."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

_MOST_COLOURS = 4
_AS_GOOD, _NEGLIGIBLE = 0.01, 1e-6
_WINDOW, _WORTH_A_WINDOW, _MOST_FITTED_VALUES = 5, 0.8, 200_000


@dataclass(frozen=True)
class Bridge:
    source: int
    """Which of the earlier values it starts from."""
    channels_last: bool
    kernels: Tensor
    """Between pictures, from nearby colours to each colour; otherwise a single factor."""
    offsets: Tensor
    unexplained: float
    """The share of the target's variance."""

    def __call__(self, sources: Sequence[Tensor], target: Tensor) -> Tensor:
        target = target.movedim(-1, 1) if self.channels_last else target
        maps = _padded(_as_maps(sources[self.source], target), self.kernels.shape[-1])
        made = functional.conv2d(maps, self.kernels, self.offsets).reshape(target.shape)
        return made.movedim(1, -1) if self.channels_last else made


def best_bridge(sources: Sequence[Tensor], target: Tensor, most_unexplained: float) -> Bridge | None:
    """Of equally good sources, the first."""
    layouts = (False, True) if target.ndim == 4 else (False,)
    tried = (_fitted(sources, number, target, last, 1) for number in range(len(sources)) for last in layouts)
    if not (bridges := [bridge for bridge in tried if bridge and bridge.unexplained < most_unexplained]):
        return None
    least = min(bridge.unexplained for bridge in bridges)
    best = next(bridge for bridge in bridges if bridge.unexplained <= least + _AS_GOOD)
    # Filters and codecs mix neighbours.
    wider = _fitted(sources, best.source, target, best.channels_last, _WINDOW) if least > _NEGLIGIBLE else None
    return wider if wider and wider.unexplained < _WORTH_A_WINDOW * best.unexplained else best


def is_picture(values: Tensor) -> bool:
    return values.ndim == 4 and values.shape[1] <= _MOST_COLOURS


def _fitted(sources: Sequence[Tensor], number: int, target: Tensor, channels_last: bool, side: int) -> Bridge | None:
    source, target = sources[number].detach(), target.movedim(-1, 1) if channels_last else target
    pictures = is_picture(source) and is_picture(target)
    fits = pictures or (source.numel() == target.numel() and side == 1)
    if not (fits and source.isfinite().all() and target.isfinite().all()):
        return None
    maps, stride = _as_maps(source, target), math.ceil(math.sqrt(target.numel() / _MOST_FITTED_VALUES)) | 1
    wanted = target if pictures else target.reshape(maps.shape)
    given, wanted = (
        functional.unfold(_padded(values, window), window, stride=stride).mT.flatten(0, 1).cpu().double()
        for values, window in ((maps, side), (wanted, 1))
    )
    given = functional.pad(given, (0, 1), value=1.0)
    weights = torch.linalg.lstsq(given, wanted, rcond=1e-6, driver="gelsd").solution
    unexplained = float((given @ weights - wanted).square().mean() / wanted.var(dim=0).mean())
    weights = weights.float().to(target.device)
    return Bridge(number, channels_last, weights[:-1].T.unflatten(1, (-1, side, side)), weights[-1], unexplained)


def _as_maps(source: Tensor, target: Tensor) -> Tensor:
    source = source.to(target.device)
    if not (is_picture(source) and is_picture(target)):
        return source.reshape(len(target), 1, 1, -1)
    same = source.shape[2:] == target.shape[2:]
    return source if same else functional.interpolate(source, target.shape[2:], mode="bilinear", antialias=True)


def _padded(maps: Tensor, side: int) -> Tensor:
    return functional.pad(maps, [side // 2] * 4, mode="replicate")
