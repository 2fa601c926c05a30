import torch

from robust_cusp.threats.region import Region, per_image


class Darkening(Region):
    """Each pixel may fall by up to epsilon, and none may rise."""

    def distance(self, images):
        fall = self.centre - images
        return fall.amax(dim=(1, 2, 3)).where((fall > -1e-6).flatten(1).all(dim=1), torch.inf)

    def start(self, generator):
        return self.project(self.centre - per_image(self.eps) * torch.rand(self.centre.shape, generator=generator))

    def direction(self, gradient):
        return gradient.sign()

    def project(self, images):
        return images.clamp((self.centre - per_image(self.eps)).clamp_min(0), self.centre)

    def extreme(self, gradient):
        return self.project(self.centre + gradient.sign())
