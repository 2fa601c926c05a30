import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from toys import linear

from robust_cusp.attacks.gradient.apgd import checkpoints
from robust_cusp.threats.registry import THREATS


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("seed", range(3))
def test_every_operation_stays_in_the_ball_and_the_box(norm, seed):
    _, images, _ = linear(seed=seed, shape=(3, 7, 5))
    generator = torch.Generator().manual_seed(seed)
    eps = torch.rand(len(images), generator=generator) ** 3 * (0.5 if norm == "linf" else 8)
    region, noise = THREATS[norm].around(images, eps), torch.randn(images.shape, generator=generator)
    for points in (
        region.start(generator),
        region.project(images + noise),
        region.extreme(noise),
        region.snap(region.extreme(noise)),
    ):
        lengths = np.linalg.norm((points - images).flatten(1).double(), ord=np.inf if norm == "linf" else 2, axis=1)
        assert (lengths <= eps.numpy() * (1 + 1e-5) + 1e-6).all()
        assert points.min() >= 0 and points.max() <= 1
    assert torch.equal(points, (points * 255).round() / 255)


def test_l2_projection_is_the_nearest_point_of_ball_and_box():
    _, images, _ = linear(count=4, shape=(1, 3, 3))
    far = images + torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
    for image, target, ours in zip(images, far, THREATS["l2"].around(images, 0.6).project(far), strict=True):
        centre, point = image.flatten().double().numpy(), target.flatten().double().numpy()
        limit = {"type": "ineq", "fun": lambda x, centre=centre: 0.36 - ((x - centre) ** 2).sum()}
        nearest = minimize(
            lambda x, point=point: ((x - point) ** 2).sum(), centre, bounds=[(0, 1)] * 9, constraints=limit, tol=1e-12
        )
        np.testing.assert_allclose(ours.flatten(), nearest.x, atol=2e-3)


@pytest.mark.parametrize("size", [1e-12, 1e-30, 1e25])
def test_tiny_and_huge_gradients_take_a_full_l2_step(size):
    region = THREATS["l2"].around(torch.full((2, 1, 4, 4), 0.5), 0.1)
    assert region.direction(torch.full((2, 1, 4, 4), size)).flatten(1).norm(dim=1).tolist() == pytest.approx([1, 1])
    assert not region.direction(torch.zeros(2, 1, 4, 4)).any()


def test_apgd_reviews_its_step_size_where_the_paper_does():
    assert list(checkpoints(100)) == [22, 41, 57, 70, 80, 87, 93, 99]
