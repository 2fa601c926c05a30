"""Survivors of 200 images on resnet2b as a module, as float and int8 ONNX files, and as an int8 service."""

import argparse
import logging
import tempfile
import warnings
from pathlib import Path

import onnxruntime
import torch
from common import print_table
from onnxruntime import quantization
from reference_models import first_images, trained
from torch import Tensor

import robust_cusp

IMAGES, EPSILONS = 200, [levels / 255 for levels in (2, 4, 8)]


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, images: Tensor) -> None:
        self.batches = iter(images.split(20))

    def get_next(self) -> dict | None:
        return None if (batch := next(self.batches, None)) is None else {"images": batch.numpy()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=Path, required=True, help="the folder that holds the .pt files")
    parser.add_argument("--cifar10", default="cifar10", help="as for --data")
    options, rows = parser.parse_args(), []
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    network, data = trained("cifar10-vnncomp-resnet2b", options.weights), first_images(options.cifar10, IMAGES)

    def attacked(title: str, model: object, **more: object) -> robust_cusp.Result:
        result = robust_cusp.sweep(model, data, EPSILONS, attacks="worst-case", device="cpu", **more)
        rows.append([title, *(round(share * IMAGES) for share in result.summary["accuracy"]), result.verdict])
        return result

    with tempfile.TemporaryDirectory() as folder:
        in_float, in_int8 = f"{folder}/float.onnx", f"{folder}/int8.onnx"
        names = {"input_names": ["images"], "dynamic_shapes": ({0: "batch"},), "verbose": False}
        torch.onnx.export(network, (data[0][:2],), in_float, **names)
        quantization.quantize_static(in_float, in_int8, Calibration(first_images(options.cifar10, 200, "train")[0]))
        session = onnxruntime.InferenceSession(in_int8)

        def service(images: object) -> object:
            return session.run(None, {"images": images})[0].argmax(axis=1)

        original = attacked("The module", network)
        attacked("Float ONNX", in_float)
        batches = [data[0], *(original.images("worst-case", eps) for eps in EPSILONS)]
        standing = (
            (torch.stack([torch.from_numpy(service(one.numpy())) for one in batches]) == data[1]).cummin(0).values
        )
        rows.append(["int8 ONNX, the module's attacks replayed", *standing.sum(dim=1).tolist(), ""])
        attacked("int8 ONNX", in_int8)
        attacked(
            "int8 labels, 100 queries, the module as surrogate",
            service,
            access="labels",
            queries=100,
            surrogate=network,
        )
    print_table(["Model", "Clean", "2/255", "4/255", "8/255", "Verdict"], rows, torch.device("cpu"))


if __name__ == "__main__":
    main()
