"""Models and data whose right answers are known."""

import numpy as np
import torch
from PIL import Image
from torch import nn

SHAPE = (1, 6, 6)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs)


def linear(classes=10, count=60, shape=SHAPE, seed=0, outputs=None):
    """A linear model, 8-bit images with many black and white pixels, and labels that are mostly its predictions."""
    generator = torch.Generator().manual_seed(seed)
    layer = nn.Linear(int(np.prod(shape)), outputs or classes)
    with torch.no_grad():
        layer.weight.copy_(torch.randn(layer.weight.shape, generator=generator))
        layer.bias.copy_(-layer.weight.sum(dim=1) / 2)
    model = nn.Sequential(nn.Flatten(), layer)
    images = ((torch.rand(count, *shape, generator=generator) * 1.6 - 0.3).clamp(0, 1) * 255).round() / 255
    weight, bias = affine(model)
    labels = torch.from_numpy((images.flatten(1).double().numpy() @ weight.T + bias).argmax(axis=1))
    labels[9::10] = (labels[9::10] + 1) % classes
    return model, images, labels


def affine(model):
    weight, bias = (value.detach().double().numpy() for value in (model[1].weight, model[1].bias))
    if len(weight) == 1:
        return np.vstack([0 * weight, weight]), np.concatenate([[0], bias])
    return weight, bias


def survives(*arguments):
    return worst_lead(*arguments) <= 0


def worst_lead(model, images, labels, eps, norm="linf"):
    """For each image, the most that a wrong class of the linear model leads by in the ball: the closed form."""
    weight, bias = affine(model)
    pixels, labels = images.flatten(1).double().numpy()[:, None], labels.numpy()
    direction = weight[None] - weight[labels][:, None]
    if norm == "linf":
        worst = (pixels + eps * np.sign(direction)).clip(0, 1)
    else:
        low, high = np.zeros((*direction.shape[:2], 1)), np.full((*direction.shape[:2], 1), 1e4)
        for _ in range(60):
            middle = (low + high) / 2
            inside = np.linalg.norm((pixels + middle * direction).clip(0, 1) - pixels, axis=2, keepdims=True) <= eps
            low, high = np.where(inside, middle, low), np.where(inside, high, middle)
        worst = (pixels + low * direction).clip(0, 1)
    leads = (worst * direction).sum(axis=2) + bias[None] - bias[labels][:, None]
    return np.where(np.arange(len(bias)) == labels[:, None], -np.inf, leads).max(axis=1)


def small_cnn(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(3, 6, 3), nn.Tanh(), nn.Flatten(), nn.Linear(6 * 36, 5)).eval()
    images = 0.3 + 0.4 * torch.rand(24, 3, 8, 8)
    with torch.no_grad():
        model[3].weight *= 20
        model[3].bias -= model(images).mean(dim=0)
        return model, images, model(images).argmax(dim=1)


def right(result, attack, eps):
    rows = result.samples.query("attack == @attack and eps == @eps")
    return (rows["prediction"] == rows["label"]).to_numpy()


def accuracy(result, attack):
    return result.summary.query("attack == @attack")["accuracy"].to_numpy()


def finding_ids(result):
    return {finding["id"] for finding in result.findings}


def check_of(result, check, score=None, model=0):
    checks = result.record["models"][model]["checks"]
    return next(found for found in checks if (found["id"], found["score"]) == (check, score))


def doubts(result, model=0):
    return {check["id"] for check in result.record["models"][model]["checks"] if check["seen"] and not check["cured"]}


def shapes_data(count, seed=0, classes=4, side=12):
    """Noisy images with a bright bar whose place gives the class: learnt in a few steps."""
    generator = np.random.default_rng(seed)
    labels = np.arange(count) % classes
    images = generator.integers(0, 120, (count, side, side))
    for image, label in zip(images, labels, strict=True):
        place = 1 + label // 2 * ((side - 3) // max(1, (classes - 1) // 2))
        (image if label % 2 else image.T)[place : place + 2, : 4 + 2 * (label // 2) + side // 3] += 130
    return images.astype(np.uint8), labels


def write_shapes(folder, train=480, test=80, classes=4, side=12):
    for part, count, seed in (("train", train, 0), ("test", test, 1)):
        images, labels = shapes_data(count, seed, classes, side)
        np.savez(folder / f"shapes-{part}.npz", x=images, y=labels)
    return folder / "shapes"


def write_backbone(folder):
    """Two layers that learn the shapes in a fraction of the ResNet's time. Returns the options that name them."""
    (folder / "backbone.py").write_text(
        "from torch import nn\n\ndef build():\n"
        "    return nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.SiLU(), nn.Flatten(), nn.Linear(200, 32), nn.Tanh())\n"
    )
    return ["--backbone", f"{folder / 'backbone.py'}:build"]


def write_user_files(folder, classes=10, count=60, shape=SHAPE):
    """net.py, net.pt and data.npz as a user would have them. Returns the toy and the options that name them."""
    model, images, labels = linear(classes, count, shape)
    (folder / "net.py").write_text(
        f"from torch import nn\n\ndef build():\n    return nn.Sequential(nn.Flatten(), nn.Linear({np.prod(shape)}, "
        f"{classes}))\n"
    )
    torch.save(model.state_dict(), folder / "net.pt")
    np.savez(folder / "data.npz", x=images.numpy(), y=labels.numpy())
    options = ["--model", f"{folder / 'net.py'}:build", "--weights", folder / "net.pt", "--data", folder / "data.npz"]
    return (model, images, labels), options


def save_picture(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    levels = np.rint(np.asarray(image) * 255).astype(np.uint8)
    Image.fromarray(levels[0] if len(levels) == 1 else levels.transpose(1, 2, 0)).save(path, "PNG")
