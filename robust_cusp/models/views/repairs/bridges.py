"""A linear map in place of a part that has no gradient (BPDA; Athalye et al., "Obfuscated Gradients")."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

_MOST_COLOURS = 4
_AS_GOOD, _NEGLIGIBLE = 0.01, 1e-6
_KERNEL, _CLEARLY_LESS, _MOST_FITTED_VALUES = 5, 0.8, 200_000


Window = tuple[float, float]
"""The share of a picture's width and height that is shown, about its centre; negative where it is flipped."""
_WHOLE, _FLIPS = (1.0, 1.0), ((-1.0, 1.0), (1.0, -1.0), (-1.0, -1.0))
_ZOOMS = [share / 64 for share in range(40, 82)]


@dataclass(frozen=True)
class Bridge:
    source: int
    """Which of the earlier values it starts from."""
    channels_last: bool
    window: Window
    kernels: Tensor
    """Between pictures, from nearby colours to each colour; otherwise a single factor."""
    offsets: Tensor
    unexplained: float
    """The share of the target's variance."""

    def __call__(self, sources: Sequence[Tensor], target: Tensor) -> Tensor:
        target = target.movedim(-1, 1) if self.channels_last else target
        maps = _padded(_as_maps(sources[self.source], target, self.window), self.kernels.shape[-1])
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

    def improved(windows: Sequence[Window], side: int = 1) -> Bridge:
        others = (_fitted(sources, best.source, target, best.channels_last, window, side) for window in windows)
        clearly = [bridge for bridge in others if bridge and bridge.unexplained < _CLEARLY_LESS * best.unexplained]
        return min(clearly, key=lambda bridge: bridge.unexplained, default=best)

    if best.unexplained > _AS_GOOD and is_picture(sources[best.source]):
        best = improved(_FLIPS)
        best = improved([(zoom * best.window[0], zoom * best.window[1]) for zoom in _ZOOMS])
    if best.unexplained > _NEGLIGIBLE and is_picture(sources[best.source]):  # filters and codecs mix neighbours
        best = improved([best.window], _KERNEL)
    return best if best.unexplained < most_unexplained else None


def is_picture(values: Tensor) -> bool:
    return values.ndim == 4 and values.shape[1] <= _MOST_COLOURS


def _fitted(
    sources: Sequence[Tensor], number: int, target: Tensor, channels_last: bool, window: Window = _WHOLE, side: int = 1
) -> Bridge | None:
    source, target = sources[number].detach(), target.movedim(-1, 1) if channels_last else target
    pictures = is_picture(source) and is_picture(target)
    fits = pictures or (source.numel() == target.numel() and (window, side) == (_WHOLE, 1))
    if not (fits and source.isfinite().all() and target.isfinite().all()):
        return None
    maps, stride = _as_maps(source, target, window), math.ceil(math.sqrt(target.numel() / _MOST_FITTED_VALUES)) | 1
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
        number, channels_last, window, weights[:-1].T.unflatten(1, (-1, side, side)), weights[-1], unexplained
    )


def _as_maps(source: Tensor, target: Tensor, window: Window) -> Tensor:
    source = source.to(target.device)
    if not (is_picture(source) and is_picture(target)):
        return source.reshape(len(target), 1, 1, -1)
    if window != _WHOLE:
        zoom = torch.tensor([[window[0], 0, 0], [0, window[1], 0]], device=source.device).expand(len(source), -1, -1)
        grid = functional.affine_grid(zoom, [*source.shape[:2], *target.shape[2:]], align_corners=False)
        return functional.grid_sample(source, grid, align_corners=False)
    same = source.shape[2:] == target.shape[2:]
    return source if same else functional.interpolate(source, target.shape[2:], mode="bilinear", antialias=True)


def _padded(maps: Tensor, side: int) -> Tensor:
    return functional.pad(maps, [side // 2] * 4, mode="replicate")
