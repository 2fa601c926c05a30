"""Our training loop beside a plain float32 loop with a DataLoader, on the same network, images and augmentation."""

import argparse
import time
from collections.abc import Callable
from unittest import mock

import torch
from common import print_table
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from robust_cusp.data.sources import load_dataset
from robust_cusp.data.split import Split
from robust_cusp.models.networks.recipe import Recipe
from robust_cusp.runtime.devices import choose_device
from robust_cusp.training.batches import ResidentData
from robust_cusp.training.loop import Trainer
from robust_cusp.training.start import initial_network

ROUNDS = 5


class Pictures(Dataset):
    def __init__(self, split: Split) -> None:
        self.pixels, self.labels = (split.images()[:, 0] * 255).round().astype("uint8"), split.labels
        shift = transforms.RandomCrop(split.shape[1:], padding=1, padding_mode="edge")
        self.transform = transforms.Compose([transforms.ToPILImage(), shift, transforms.ToTensor()])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(self.pixels[index]), self.labels[index]


def plain_loop(recipe: Recipe, split: Split, device: torch.device) -> Callable[[], None]:
    network = initial_network(recipe, split).to(device).train()
    optimiser = torch.optim.AdamW(network.parameters(), recipe.learning_rate)
    loader = DataLoader(Pictures(split), recipe.batch_size, shuffle=True, num_workers=4 * (device.type == "cuda"))

    def epoch() -> None:
        for images, labels in loader:
            loss = functional.cross_entropy(network(images.to(device)).logits, labels.to(device))
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        loss.item()

    return epoch


def our_loop(recipe: Recipe, split: Split, device: torch.device) -> Callable[[], None]:
    return Trainer(initial_network(recipe, split), ResidentData(split, device), recipe).train_epoch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--images", type=int, nargs="+", default=[2560, 384], help="in an epoch, at each width")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    device, train, rows = choose_device(options.device), load_dataset(None).train, []
    assert train is not None
    for width, count in zip(options.widths, options.images, strict=True):
        baseline, cusp = (Recipe(method, width=width, epochs=ROUNDS) for method in ("baseline", "cusp"))
        float32 = mock.patch("robust_cusp.runtime.devices.has_native_bf16", return_value=False)
        loops = {
            "plain loop": plain_loop(baseline, train[:count], device),
            "baseline": our_loop(baseline, train[:count], device),
            "cusp": our_loop(cusp, train[:count], device),
            "baseline, float32 only": float32(our_loop(baseline, train[:count], device)),
        }
        # Taking turns, and each loop's best epoch, keeps a busy moment of the machine from deciding the ratio.
        best = dict.fromkeys(loops, float("inf"))
        for _ in range(ROUNDS):
            for name, epoch in loops.items():
                started = time.perf_counter()
                epoch()
                best[name] = min(best[name], time.perf_counter() - started)
        rows += [
            [width, name, f"{count / seconds:,.0f}", f"{best['plain loop'] / seconds:.2f}"]
            for name, seconds in best.items()
        ]
    print_table(["Width", "Loop", "Images a second", "Times the plain loop"], rows, device)


if __name__ == "__main__":
    main()
