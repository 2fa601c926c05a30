"""Survivors of 100 images for small networks of each usual family: as a module, and as each kind of ONNX file."""

import argparse
import logging
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from common import print_table
from reference_models import first_images
from torch import Tensor, nn

import robust_cusp

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from onnx_exports import CLASSES, FAMILIES, exported, in_float16, optimised, quantised

IMAGES, EPS, STEPS = 100, 1 / 255, 150


def of_first_classes(data: str, count: int, part: str) -> tuple[Tensor, Tensor]:
    images, labels = first_images(data, 3 * count, part)
    return images[labels < CLASSES][:count], labels[labels < CLASSES][:count]


def briefly_trained(family: str, images: Tensor, labels: Tensor) -> nn.Module:
    torch.manual_seed(0)
    network = FAMILIES[family]().train()
    for norm in (layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)):
        norm.momentum = 0.1
    optimiser = torch.optim.AdamW(network.parameters(), 3e-3)
    for rows in torch.randint(len(images), (STEPS, 64)):
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(images[rows]), labels[rows]).backward()
        optimiser.step()
    return network.eval()


def files(network: nn.Module, images: Tensor, folder: str) -> Iterator[tuple[str, str]]:
    """The older exporter stops short of opset 23."""
    yield (
        "TorchScript exporter, opset 17",
        (old := exported(network, images[:2], f"{folder}/old.onnx", opset_version=17)),
    )
    for opset in (17, 23):
        new = exported(network, images[:2], f"{folder}/new{opset}.onnx", dynamo=True, opset_version=opset)
        yield f"torch.export exporter, opset {opset}", new
    yield "Optimised", optimised(new)
    yield "float16", in_float16(new)
    for form in ("QDQ", "QOperator"):
        yield form, quantised(old, images, form)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar10", default="cifar10", help="as for --data")
    parser.add_argument("--families", nargs="+", default=list(FAMILIES)[:6])
    options, columns = parser.parse_args(), {}
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    train, test = of_first_classes(options.cifar10, 2000, "train"), of_first_classes(options.cifar10, IMAGES, "test")
    for family in options.families:
        network = briefly_trained(family, *train)
        with tempfile.TemporaryDirectory() as folder:
            for title, model in (("The module", network), *files(network, train[0][:100], folder)):
                started = time.process_time()
                result = robust_cusp.sweep(
                    model, test, EPS, attacks="worst-case", effort="quick", device="cpu", min_clean_accuracy=0
                )
                clean, left = (round(share * IMAGES) for share in result.summary["accuracy"])
                if not result.record["passes"]["backward"]:
                    raise RuntimeError(f"{family}, {title}, has no gradients: {result.record['models'][0]['notes']}")
                columns.setdefault(title, []).append(left)
                print(
                    family,
                    title,
                    clean,
                    left,
                    result.verdict,
                    f"{time.process_time() - started:.0f} s",
                    sep=" | ",
                    flush=True,
                )
    print_table(["Form", *options.families], [[title, *row] for title, row in columns.items()], torch.device("cpu"))


if __name__ == "__main__":
    main()
