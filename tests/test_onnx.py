"""ONNX files: the copy in torch against onnxruntime, and whole sweeps against the closed form."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torchvision
from onnxruntime import quantization
from torch import nn
from torch.nn import functional
from toys import Apply, check_of, linear, right, small_cnn, survives, write_user_files

import robust_cusp
from robust_cusp.models.loading.formats import load_spec

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("short_random_search")]


def exported(model, example, path, any_batch=True, **options):
    if options.setdefault("dynamo", False):
        options["dynamic_shapes"] = ({0: "batch"},) if any_batch else None
    else:
        options["dynamic_axes"] = {"images": {0: "batch"}} if any_batch else None
    torch.onnx.export(model.eval(), (example,), path, input_names=["images"], verbose=False, **options)
    return str(path)


def quantised(path, images, form):
    batches = iter([{"images": image.numpy()} for image in images.split(1)])
    if form == "dynamic":
        quantization.quantize_dynamic(path, f"{path}8.onnx", weight_type=quantization.QuantType.QUInt8)
    else:
        reader = type("Reader", (), {"get_next": lambda _: next(batches, None)})()
        options = {"quant_format": quantization.QuantFormat[form], "per_channel": True, "reduce_range": True}
        quantization.quantize_static(
            path, f"{path}8.onnx", reader, activation_type=quantization.QuantType.QUInt8, **options
        )
    return f"{path}8.onnx"


class Varied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 8, 2, padding="same"), nn.InstanceNorm2d(8, affine=True), nn.PReLU(8))
        self.second = nn.Sequential(
            nn.Conv2d(8, 8, 3, 2, 1, groups=4, padding_mode="reflect"), nn.GroupNorm(2, 8), nn.ELU()
        )
        self.pools = nn.Sequential(
            nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.AvgPool2d(3, 1, 1, count_include_pad=False)
        )
        self.head = nn.Linear(12, 5)

    def forward(self, images):
        maps = self.second(self.first(functional.interpolate(images.flip(3), scale_factor=1.5, mode="bilinear")))
        left, other = functional.leaky_relu(self.pools(maps)).chunk(2, dim=1)
        maps = torch.cat(
            [
                functional.relu6(left) * other.sigmoid(),
                functional.pad(left[:, :, ::2], (0, 0, 1, 2))[:, :, : left.shape[2]],
            ],
            1,
        )
        features = torch.cat([maps.mean(dim=(2, 3)), other.amax(dim=(2, 3))], dim=1)
        return self.head(functional.normalize(features.where(features > 0, features.tanh()))).log_softmax(dim=1)


def tiny_vit():
    model = torchvision.models.VisionTransformer(16, 8, 1, 2, 8, 16, num_classes=5)
    nn.init.normal_(model.heads.head.weight)
    return model


def tiny_mobilenet():
    model = torchvision.models.mobilenet_v3_small(num_classes=5, width_mult=0.25)
    model.features = model.features[:3]
    model.classifier = nn.Linear(8, 5)
    model(torch.rand(8, 3, 16, 16))
    return model


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (Varied, {"opset_version": 11}),
        (Varied, {"opset_version": 17, "any_batch": False}),
        (Varied, {"dynamo": True}),
        (tiny_vit, {"opset_version": 17}),
        (tiny_vit, {"dynamo": True, "any_batch": False}),
        (tiny_mobilenet, {"opset_version": 14}),
    ],
)
def test_the_copy_in_torch_gives_the_modules_logits_and_gradients(build, options, tmp_path):
    torch.manual_seed(0)
    model, images = build(), torch.rand(3, 3, 16, 16, requires_grad=True)
    loaded = load_spec(exported(model, torch.rand(2, 3, 16, 16), tmp_path / "net.onnx", **options))
    wanted, found = model(images), loaded.twin[1](images)
    torch.testing.assert_close(found, loaded.forward(images), atol=1e-4, rtol=1e-3)
    gradients = [torch.autograd.grad(logits[:, 0].sum(), images)[0] for logits in (found, wanted)]
    assert gradients[1].any() and (gradients[0] - gradients[1]).norm() < 1e-3 * gradients[1].norm()


FORMS = {
    "plain": (lambda model: model, lambda images: images, {}),
    "one image": (lambda model: model, lambda images: images[:1], {"any_batch": False}),
    "four images, external weights": (
        lambda model: model,
        lambda images: images[:4],
        {"any_batch": False, "dynamo": True},
    ),
    "channels last, softmax": (
        lambda model: nn.Sequential(
            Apply(lambda x: x.permute(0, 3, 1, 2)), model, Apply(lambda z: (20 * z).softmax(1))
        ),
        lambda images: images.permute(0, 2, 3, 1),
        {},
    ),
    "bytes": (lambda model: nn.Sequential(Apply(lambda x: x.float() / 255), model), lambda images: images.byte(), {}),
    "signed bytes": (
        lambda model: nn.Sequential(Apply(lambda x: (x.float() + 128) / 255), model),
        lambda images: images.char(),
        {},
    ),
    "more outputs": (
        lambda model: nn.Sequential(model, Apply(lambda z: (z, z.topk(3).indices, z.sum()))),
        lambda images: images,
        {},
    ),
    "labels": (lambda model: nn.Sequential(model, Apply(lambda z: z.argmax(dim=1))), lambda images: images, {}),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_file_gives_the_closed_form(form, tmp_path):
    toy, (wrap, example, options) = linear(count=30, shape=(3, 6, 6)), FORMS[form]
    path = exported(wrap(toy[0]), example(toy[1]), tmp_path / "net.onnx", **options)
    result = robust_cusp.sweep(path, toy[1:], "2/255,6/255", attacks="worst-case", effort="quick", fail_under=0.01)
    assert result.passed and (tmp_path / "net.onnx.data").exists() == ("external" in form)
    for eps in (2 / 255, 6 / 255):
        assert right(result, "worst-case", eps).tolist() == survives(*toy, eps).tolist()


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_an_int8_file_is_judged_itself_and_falls_to_whatever_the_float_attack_breaks(form, tmp_path):
    model, images, labels = small_cnn()
    model[1] = nn.ReLU()
    model[3].bias.data -= model(images).mean(dim=0)
    labels = model(images).argmax(dim=1)
    path = quantised(exported(model, images, tmp_path / "net.onnx"), images, form)
    result = robust_cusp.sweep(path, (images, labels), 0.01, attacks="worst-case", effort="quick")
    session = onnxruntime.InferenceSession(path)

    def is_right(batch):
        return (
            np.array([session.run(None, {"images": one.numpy()})[0].argmax() for one in batch.split(1)])
            == labels.numpy()
        )

    standing = right(result, "worst-case", 0.01)
    assert standing.tolist() == is_right(result.images("worst-case", 0.01)).tolist()
    assert 0 < standing.sum() <= is_right(robust_cusp.attack(model, images, labels, 0.01, seed=0)).sum() < 20
    assert "quantised" in check_of(result, "repaired-gradient")["seen"] and result.verdict == "ungated"


def test_a_defence_inside_the_file_is_named_and_brings_the_search(tmp_path):
    toy = linear(count=20)
    path = exported(nn.Sequential(Apply(lambda x: (x * 15 + 0.5).floor() / 15), toy[0]), toy[1], tmp_path / "net.onnx")
    result = robust_cusp.sweep(path, toy[1:], 0.1, norm="l2", attacks="pgd", effort="quick")
    assert "rounded" in check_of(result, "repaired-gradient")["seen"] and "worst-case" in set(result.summary["attack"])
    assert result.verdict == "inconclusive"


def test_an_unknown_operator_makes_it_a_black_box(tmp_path):
    toy = linear(classes=3, count=10)
    path = exported(nn.Sequential(toy[0], Apply(torch.atan)), toy[1], tmp_path / "net.onnx")
    result = robust_cusp.sweep(path, toy[1:], 0.06, queries=100)
    assert "its operator Atan" in repr(result) and result.record["models"][0]["access"] == "scores"


@pytest.mark.usefixtures("no_figures")
def test_the_command_line_notices_changed_or_missing_weights(cli, tmp_path):
    toy, options = write_user_files(tmp_path, count=20)
    graph = onnx.load(exported(toy[0], toy[1], tmp_path / "net.onnx"))
    onnx.save(graph, "net.onnx", save_as_external_data=True, location="net.data", size_threshold=0)
    words = ["review", "--model", "net.onnx", *options[4:], "--eps", 0.03, "--effort", "quick", "--out", "run"]
    assert cli(*words)[0] == cli(*words)[0] == 0
    (np.fromfile("net.data", np.float32) * 2).tofile("net.data")
    assert "the weights was" in cli(*words)[1]
    (tmp_path / "net.data").unlink()
    assert "keep that beside it" in cli(*words)[1]
