"""Trains the tests' small ReLU network, and finds by mixed-integer programming exactly which images can be attacked.

It writes tests/solved-network.npz, in a quarter of an hour. No attack of ours has a part in the answers.
"""

from pathlib import Path

import numpy as np
import torch
from scipy.optimize import Bounds, LinearConstraint, milp
from torch import Tensor, nn
from torch.nn import functional

from robust_cusp.data.sources import load_dataset
from robust_cusp.data.split import Split

CLASSES, SIDE, UNITS, EPS, IMAGES = [0, 1, 2, 3, 8], 7, 20, 0.08, 400


def shrunk(split: Split) -> tuple[Tensor, Tensor]:
    kept = split[np.isin(split.labels, CLASSES)]
    levels = (functional.adaptive_avg_pool2d(torch.from_numpy(kept.images()), SIDE) * 255).round()
    return levels / 255, torch.from_numpy(np.searchsorted(CLASSES, kept.labels))


def one_step(network: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    loss = functional.cross_entropy(network(images := images.clone().requires_grad_()), labels)
    return (images + EPS * torch.autograd.grad(loss, images)[0].sign()).clamp(0, 1).detach()


def trained(images: Tensor, labels: Tensor) -> tuple[nn.Sequential, nn.Linear]:
    """Training against one-step attacks leaves weak points that few steps do not find. The detector is a linear layer
    on the last hidden units, taught to tell such attacks from clean images."""
    hidden = [nn.Flatten(), nn.Linear(SIDE**2, UNITS), nn.ReLU(), nn.Linear(UNITS, UNITS), nn.ReLU()]
    network, detector = nn.Sequential(*hidden, nn.Linear(UNITS, len(CLASSES))), nn.Linear(UNITS, 1)
    optimiser = torch.optim.Adam([*network.parameters(), *detector.parameters()], 0.01)
    for rows in torch.randint(len(labels), (4000, 128)):
        batch = torch.cat([images[rows], one_step(network, images[rows], labels[rows])])
        is_attack = (torch.arange(len(batch)) >= len(rows)).float()
        loss = functional.cross_entropy(network(batch), labels[rows].repeat(2))
        loss += functional.binary_cross_entropy_with_logits(detector(network[:-1](batch))[:, 0], is_attack)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return network, detector


def can_reach(
    layers: list[tuple[np.ndarray, np.ndarray]], image: np.ndarray, goals: np.ndarray, least: np.ndarray
) -> bool:
    """Whether any image within EPS makes `goals @ last hidden units >= least`, with a binary variable for each ReLU."""
    pixels, total = len(image), len(image) + 4 * UNITS
    eye, integer = np.eye(total), np.zeros(total)
    low, high = np.zeros(total), np.ones(total)
    low[:pixels], high[:pixels] = (image - EPS).clip(0), (image + EPS).clip(max=1)
    inputs, constraints = slice(0, pixels), []
    for number, (weight, bias) in enumerate(layers):
        units = slice(pixels + 2 * number * UNITS, pixels + (2 * number + 1) * UNITS)
        gates = slice(units.stop, units.stop + UNITS)
        centre, radius = weight @ (low + high)[inputs] / 2 + bias, np.abs(weight) @ (high - low)[inputs] / 2
        below, above = (centre - radius).clip(max=0), (centre + radius).clip(0)
        excess = eye[units] - weight @ eye[inputs]
        constraints += [
            LinearConstraint(excess, lb=bias),
            LinearConstraint(excess - below[:, None] * eye[gates], ub=bias - below),
            LinearConstraint(eye[units] - above[:, None] * eye[gates], ub=0),
        ]
        low[units], high[units], integer[gates], inputs = (centre - radius).clip(0), above, 1, units
    constraints.append(LinearConstraint(goals @ eye[inputs], lb=least))
    result = milp(np.zeros(total), constraints=constraints, integrality=integer, bounds=Bounds(low, high))
    assert result.status in (0, 2), result.message
    return result.status == 0


def main() -> None:
    torch.manual_seed(0)
    dataset = load_dataset(None)
    assert dataset.train is not None
    network, detector = trained(*shrunk(dataset.train))
    images, labels = (values[:IMAGES] for values in shrunk(dataset.test))
    threshold = detector(network[:-1](images)).quantile(0.95).item()
    *hidden, (weight, bias), (watched, offset) = (
        (layer.weight.detach().double().numpy(), layer.bias.detach().double().numpy())
        for layer in (*network[1::2], detector)
    )
    breakable, evadable = [], []
    for image, label in zip(images.flatten(1).double().numpy(), labels.tolist(), strict=True):
        goals = [
            (weight[[rival]] - weight[label], bias[label] - bias[[rival]])
            for rival in range(len(CLASSES))
            if rival != label
        ]
        goals = [goal for goal in goals if can_reach(hidden, image, *goal)]
        unflagged = ((np.vstack([rows, -watched]), np.append(least, offset - threshold)) for rows, least in goals)
        breakable.append(bool(goals))
        evadable.append(any(can_reach(hidden, image, *goal) for goal in unflagged))
    weights = nn.ModuleDict({"network": network, "detector": detector}).state_dict()
    np.savez_compressed(
        Path(__file__).parents[1] / "tests" / "solved-network.npz",
        **{name: values.numpy() for name, values in weights.items()},
        **{"images": (images * 255).round().byte().numpy(), "labels": labels.numpy(), "eps": EPS},
        **{"threshold": threshold, "breakable": breakable, "evadable": evadable},
    )


if __name__ == "__main__":
    main()
