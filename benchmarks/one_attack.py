"""`robust_cusp.attack` beside torchattacks on a batch of 128, at equal steps, on a model that is being trained."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import reference_models
import torch
import torchattacks
import torchvision
from common import print_table
from torch import nn

import robust_cusp
from robust_cusp.runtime.devices import choose_device

BATCH, EPS, STEPS = 128, 8 / 255, 10
MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, int, int]]] = {
    "ResNet-18": (partial(torchvision.models.resnet18, num_classes=10), (3, 32, 32)),
    "ResNet-20": (reference_models.ResNet20, (3, 32, 32)),
    "A plain CNN": (reference_models.plain_cnn, (3, 32, 32)),
    "resnet2b": (reference_models.ResNet2b, (3, 32, 32)),
    "TRADES' small CNN": (reference_models.trades, (1, 28, 28)),
    "Wong and Kolter's CNN": (reference_models.wong_kolter, (1, 28, 28)),
    "ViT, 4 layers": (
        partial(torchvision.models.VisionTransformer, 32, 8, 4, 4, 128, 256, num_classes=10),
        (3, 32, 32),
    ),
    "MLP": (lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 10)), (1, 28, 28)),
}


def median_seconds(calls: list[Callable[[], torch.Tensor]], seconds: float) -> list[float]:
    """Taking turns keeps a busy moment of the machine from deciding the ratio."""
    times, end = [[] for _ in calls], time.perf_counter() + seconds
    while len(times[0]) < 4 or time.perf_counter() < end:
        for own, call in zip(times, calls, strict=True):
            started = time.perf_counter()
            call().sum().item()
            own.append(time.perf_counter() - started)
    return [median(own[1:]) for own in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5, help="for each model and attack")
    parser.add_argument("--device", default="auto")
    options, rows = parser.parse_args(), []
    device = choose_device(options.device)
    for name, (build, shape) in MODELS.items():
        torch.manual_seed(0)
        model, images = build().to(device), torch.rand(BATCH, *shape, device=device)
        nn.init.normal_([layer for layer in model.modules() if isinstance(layer, nn.Linear)][-1].weight, std=0.1)
        labels = model(images).argmax(dim=1)
        ours, rows = partial(robust_cusp.attack, model, images, labels, EPS), [*rows, [name]]
        for mine, theirs in (
            (partial(ours, "pgd", steps=STEPS), torchattacks.PGD(model, EPS, 2.5 * EPS / STEPS, STEPS)),
            (partial(ours, "fgsm"), torchattacks.FGSM(model, EPS)),
        ):
            own, peer = median_seconds([mine, partial(theirs, images, labels)], options.seconds)
            rows[-1] += [f"{1000 * own:.1f}", f"{peer / own:.2f}"]
    header = ["Model", f"PGD-{STEPS}, ms", "Times torchattacks", "FGSM, ms", "Times torchattacks"]
    print_table(header, rows, device)


if __name__ == "__main__":
    main()
