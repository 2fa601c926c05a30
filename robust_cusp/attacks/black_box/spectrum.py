"""Noise that learns, from all images together, at which frequencies and colours the model is sensitive."""

import torch
from torch import Tensor

_BANDS_PER_OCTAVE = 1.5
_MEMORY, _POOLED_MEMORY, _ROUNDS_BETWEEN_CHANGES = 0.95, 0.98, 8
# The noise follows the gradient's power less than in proportion, and never leaves a band out.
_FLOOR, _EXPONENT = 0.05, 0.7


class Spectrum:
    def __init__(self, images: Tensor) -> None:
        self.shape = channels, height, width = images.shape[1:]

        def bands(frequencies: Tensor, size: int) -> Tensor:
            return ((frequencies.abs() * size + 0.5).log2().add(1) * _BANDS_PER_OCTAVE).long()

        # Along the channels, frequency 0 is brightness and the others are colour.
        is_colour = (torch.arange(channels) > 0).view(-1, 1, 1)
        down, across = bands(torch.fft.fftfreq(height), height)[:, None], bands(torch.fft.rfftfreq(width), width)
        _, band, sizes = (is_colour * 10_000 + down * 100 + across).unique(return_inverse=True, return_counts=True)
        self.band, self.sizes = band.to(images.device), sizes.to(images.device)
        self.power, self.agreement = (torch.full_like(self.sizes, start, dtype=torch.float32) for start in (1, 0))
        self.earlier = torch.zeros(len(images), *band.shape, 2, device=images.device)
        self.rounds = 0

    def noise(self, asked: Tensor, each: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """For images that were `asked` so many queries: noise with a variance of 1, and its parts for `learn`.

        It grows whiter as the queries outnumber the pixels, since coloured noise gives a filtered gradient.
        """
        exponent = 0.5 / (1 + (asked / self.shape.numel()).square())
        amplitude = (self.power ** exponent[:, None])[:, None, self.band, None]
        white = torch.randn(len(asked), each, *self.earlier.shape[1:], generator=generator, device=asked.device)
        noise = torch.fft.irfftn(torch.view_as_complex(white * amplitude), s=self.shape)
        return noise.div_(noise.square().mean(dim=(1, 2, 3, 4), keepdim=True).sqrt()), white.div_(amplitude)

    def learn(self, rows: Tensor, parts: Tensor, weights: Tensor) -> None:
        """One estimate of a gradient is mostly noise, but its product with earlier ones is power alone on average."""
        estimate = (weights[:, None] @ parts.flatten(2)).view_as(self.earlier[rows])
        products = (estimate * self.earlier[rows]).sum(dim=(0, -1))
        self.agreement.mul_(_POOLED_MEMORY).index_add_(0, self.band.flatten(), products.flatten())
        self.earlier[rows] = _MEMORY * self.earlier[rows] + estimate
        self.rounds += 1
        if self.rounds % _ROUNDS_BETWEEN_CHANGES == 0:
            measured = self.agreement.clamp_min(0)
            relative = measured / self.sizes * self.sizes.sum() / measured.sum().clamp_min(1e-20)
            self.power = (self.power + (relative + _FLOOR) ** _EXPONENT) / 2
