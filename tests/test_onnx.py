"""ONNX files: the copy in torch against onnxruntime, and whole sweeps against the closed form."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node
from onnx_exports import FAMILIES, SIDE, exported, in_float16, of_family, optimised, quantised
from torch import nn
from torch.nn import functional
from toys import Apply, accuracy, check_of, linear, right, save_picture, small_cnn, survives, write_user_files

import robust_cusp
from robust_cusp import InputError
from robust_cusp.models.loading.formats import load_spec
from robust_cusp.models.loading.onnx.operators.table import OPERATORS

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("short_random_search", "short_adaptive")]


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


class Rarer(nn.Module):
    def __init__(self):
        super().__init__()
        self.grow, self.norm = nn.ConvTranspose2d(3, 8, 3, 2, 1, output_padding=1), nn.GroupNorm(2, 8)
        self.mix, self.head = nn.Parameter(torch.randn(2, 4)), nn.Linear(36, 5)

    def forward(self, images):
        maps = functional.interpolate(images, scale_factor=0.7, mode="bilinear", align_corners=True)
        maps = functional.pixel_shuffle(functional.selu(self.norm(self.grow(maps))), 2)
        maps = torch.einsum("nchw,cd->ndhw", functional.interpolate(maps, (9, 9), mode="bicubic"), self.mix)
        maps = functional.celu(maps.roll(1, 2).cumsum(3))
        maps[:, 0, :2] = 0.5
        return self.head(functional.avg_pool2d(maps, 3).flatten(1))


def copy_of(path, images):
    loaded = load_spec(str(path))
    loaded = loaded.settle(loaded, images.detach(), torch.zeros(len(images)))
    assert loaded.twin, loaded.notes
    return loaded.twin[1]


def gradient_error(copy, model, images):
    images = images.clone().requires_grad_()
    found, wanted = (torch.autograd.grad(one(images)[:, 0].sum(), images)[0] for one in (copy, model))
    return (found - wanted).norm() / wanted.norm()


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (Varied, {"opset_version": 11}),
        (Varied, {"opset_version": 17, "any_batch": False}),
        (Varied, {"dynamo": True, "opset_version": 21}),
        (Rarer, {"opset_version": 17}),
    ],
)
def test_the_copy_in_torch_gives_the_modules_gradients(build, options, tmp_path):
    torch.manual_seed(0)
    model, images = build(), torch.rand(3, 3, 16, 16)
    path = exported(model, images[:2], tmp_path / "net.onnx", **options)
    for file in (path, optimised(path, "ALL")):
        assert gradient_error(copy_of(file, images), model, images) < 1e-3


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {"opset_version": 17}) for family in FAMILIES),
        ("ViT", {"dynamo": True, "opset_version": 23, "any_batch": False}),
    ],
)
def test_each_family_has_its_gradients_however_the_file_was_converted(family, options, tmp_path):
    model, images = of_family(family), torch.rand(3, 3, SIDE, SIDE)
    path = exported(model, images[:1], tmp_path / "net.onnx", **options)
    errors = {path: 1e-3, optimised(path): 1e-3, optimised(path, "ALL"): 1e-3, in_float16(path): 0.1}
    # Rounded weights make it another network, but one that is much alike.
    calibration = torch.cat([images, images.round()])  # wider than the images, so that nothing saturates on them
    errors |= {quantised(path, calibration, form): 0.6 for form in ("QDQ", "QOperator")}
    if options["opset_version"] < 23:  # from the Attention operator, onnxruntime makes a file that it cannot run
        errors[quantised(path, calibration, "dynamic")] = 0.6
    for file, allowed in errors.items():
        copy = copy_of(file, images)
        assert gradient_error(copy, model, images) < allowed and copy.takes_any_batch, file


def test_sums_that_saturate_in_onnxruntime_are_no_fault_of_the_copy(tmp_path):
    model, images = of_family("MobileNetV3"), torch.rand(3, 3, SIDE, SIDE)
    path = quantised(exported(model, images, tmp_path / "net.onnx"), images, "QOperator", reduce_range=False)
    assert gradient_error(copy_of(path, images), model, images) < 1


@pytest.mark.parametrize("end", [lambda z: (100 * z).softmax(dim=1), lambda z: z.argmax(dim=1)])
def test_a_graph_for_one_image_that_would_mix_a_batch_gets_one_at_a_time(end, tmp_path):
    model, images, _ = linear(count=3)
    whitened = nn.Sequential(Apply(lambda x: 0.5 + (x - x.mean()) / 100 + x - 0.5), model, Apply(end))
    assert (
        copy_of(exported(whitened, images[:1], tmp_path / "net.onnx", any_batch=False), images).takes_any_batch is False
    )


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
    path = exported(nn.Sequential(toy[0], Apply(lambda z: z + 0 * torch.rand_like(z))), toy[1], tmp_path / "net.onnx")
    result = robust_cusp.sweep(path, toy[1:], 0.06, queries=100)
    assert "its operator RandomUniformLike" in repr(result) and result.record["models"][0]["access"] == "scores"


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


TOY = linear(classes=4, count=30, shape=(3, 6, 6))
EPS = 6 / 255


def value(name, shape=None, kind=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, kind, shape)


def written(folder, before=(), after=(), shape=("n", 3, 6, 6), constants=None, metadata=None, **more):
    """The toy as a file. `before` leads from x to its pixels, and `after` from its logits z to the outputs."""
    weights = {name: one.detach().numpy() for name, one in TOY[0][1].named_parameters()}
    weights |= {"rows": np.array([-1, 108])} | (constants or {})
    nodes = [
        *(before or [make_node("Identity", ["x"], ["pixels"])]),
        make_node("Reshape", ["pixels", "rows"], ["flat"]),
        make_node("Gemm", ["flat", "weight", "bias"], ["z"], transB=1),
        *(after or [make_node("Identity", ["z"], ["out"])]),
    ]
    tensors = [numpy_helper.from_array(np.asarray(one), name) for name, one in weights.items()]
    inputs, outputs = [value("x", shape), *more.get("inputs", ())], more.get("outputs", [value("out")])
    graph = helper.make_graph(nodes[:: more.get("order", 1)], "toy", inputs, outputs, tensors)
    opsets = [
        helper.make_opsetid(*pair) for pair in (("", more.get("opset", 21)), ("ai.onnx.ml", 2), ("com.microsoft", 1))
    ]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    helper.set_model_props(model, metadata or {})
    onnx.save(model, folder / "toy.onnx")
    return str(folder / "toy.onnx")


def attacked(path, data=TOY[1:], **options):
    return robust_cusp.sweep(path, data, EPS, attacks="worst-case", effort="quick", **options)


def notes_of(result):
    return " ".join(result.record["models"][0]["notes"])


def to_channels_first(*shape):
    nodes = [
        make_node("Reshape", ["x", "sides"], ["last"]),
        make_node("Transpose", ["last"], ["pixels"], perm=[0, 3, 1, 2]),
    ]
    return {"before": nodes, "constants": {"sides": np.array([-1, 6, 6, 3])}, "shape": shape}


def scores_in_a_map(**classes):
    scores = helper.make_map_type_proto(
        TensorProto.STRING if "classlabels_strings" in classes else TensorProto.INT64, value("").type
    )
    nodes = [make_node("Softmax", ["z"], ["p"]), make_node("ZipMap", ["p"], ["out"], domain="ai.onnx.ml", **classes)]
    return {"after": nodes, "outputs": [helper.make_value_info("out", helper.make_sequence_type_proto(scores))]}


NAMES = ["wren", "ant", "yak", "bee"]
NAMING = [
    make_node("ArgMax", ["z"], ["number"], axis=1, keepdims=0),
    make_node("LabelEncoder", ["number"], ["name"], domain="ai.onnx.ml", keys_int64s=range(4), values_strings=NAMES),
]
ODD_FILES = {
    "a column": {"shape": (1, 108, 1)},
    "no batch axis": {"shape": (3, 6, 6)},
    "a vector": {"shape": (108,)},
    "a frame axis": {"shape": ("n", 1, 3, 6, 6)},
    "flat, channels last": to_channels_first("n", 108),
    "rows of pixels": to_channels_first(1, 36, 3),
    "no batch axis, channels last": to_channels_first(6, 6, 3),
    "keep_prob": {"before": [make_node("Mul", ["x", "keep_prob"], ["pixels"])], "inputs": [value("keep_prob", ())]},
    "dropout with an unused mask": {
        "after": [make_node("Dropout", ["z"], ["kept", "mask"]), make_node("Softmax", ["kept"], ["out"])],
        "opset": 9,
    },
    "unsorted nodes": {"order": -1},
    "scores in a map": scores_in_a_map(classlabels_int64s=range(4)),
    "a name beside the scores": {"after": NAMING, "outputs": [value("name", None, TensorProto.STRING), value("z")]},
    "pixels to 255, blue first": {
        "before": [make_node("Gather", ["x", "swap"], ["rgb"], axis=1), make_node("Div", ["rgb", "white"], ["pixels"])],
        "constants": {"swap": np.array([2, 1, 0]), "white": np.float32(255)},
        "metadata": {"Image.NominalPixelRange": "NominalRange_0_255", "Image.BitmapPixelFormat": "Bgr8"},
    },
}


@pytest.mark.parametrize("name", ODD_FILES)
def test_an_odd_file_has_gradients_and_gives_the_closed_form(name, tmp_path):
    result = attacked(written(tmp_path, **ODD_FILES[name]))
    assert right(result, "worst-case", EPS).tolist() == survives(*TOY, EPS).tolist()
    assert result.record["passes"]["backward"] > 0 and ("metadata" in notes_of(result)) == ("255" in name)


@pytest.mark.parametrize(
    "how",
    [
        {"metadata": {"task": "classify", "names": str(dict(enumerate(NAMES)))}},
        {"metadata": {"labels": '["wren", "ant", "yak", "bee"]'}},
        scores_in_a_map(classlabels_strings=NAMES),
        {"after": NAMING, "outputs": [value("name", None, TensorProto.STRING)]},
    ],
)
def test_class_names_in_the_file_are_matched_to_the_folders(how, tmp_path):
    for index, (image, label) in enumerate(zip(*TOY[1:], strict=True)):
        save_picture(image, tmp_path / "data" / NAMES[label] / f"{index}.png")
    result = attacked(written(tmp_path, **how), str(tmp_path / "data"), queries=10)
    assert accuracy(result, "clean") == survives(*TOY, 0).mean()


def test_options_override_wrong_metadata(tmp_path):
    path = written(tmp_path, metadata=ODD_FILES["pixels to 255, blue first"]["metadata"])
    assert accuracy(attacked(path, mean=0, std=1, no_bgr=True), "worst-case") == survives(*TOY, EPS).mean()


def test_a_second_input_is_named_as_the_cause(tmp_path):
    path = written(tmp_path, [make_node("Mul", ["x", "gain"], ["pixels"])], inputs=[value("gain", ())])
    with pytest.raises(InputError, match="has the inputs x, gain"):
        attacked(path)


def test_images_of_another_size_are_never_reshaped_to_fit(tmp_path):
    with pytest.raises(InputError, match="--resize 6"):
        attacked(written(tmp_path), (TOY[1].view(-1, 3, 4, 9), TOY[2]))


SLIGHTLY_WRONG = {
    "Tanh": lambda values: (1.02 * values).tanh(),
    "Softsign": lambda values: values.no_such_method(),
}


@pytest.mark.parametrize("form", ["float", "labels", "float16", "QDQ"])
@pytest.mark.parametrize("operator", SLIGHTLY_WRONG)
def test_a_copy_that_departs_from_onnxruntime_is_not_used_and_the_node_is_named(operator, form, tmp_path, monkeypatch):
    monkeypatch.setitem(OPERATORS, operator, SLIGHTLY_WRONG[operator])
    after = [make_node("Mul", ["z", "small"], ["near"]), make_node(operator, ["near"], ["squashed"], "culprit")]
    after.append(
        make_node("ArgMax", ["squashed"], ["out"], axis=1)
        if form == "labels"
        else make_node("Identity", ["squashed"], ["out"])
    )
    outputs = [value("out", None, TensorProto.INT64 if form == "labels" else TensorProto.FLOAT)]
    path = written(tmp_path, after=after, constants={"small": np.float32(0.05)}, outputs=outputs)
    path = in_float16(path) if form == "float16" else quantised(path, TOY[1], form) if form == "QDQ" else path
    result = attacked(path, queries=10)
    assert f"in the node 'culprit' ({operator})" in notes_of(result)
    assert result.record["passes"]["backward"] == 0 and result.verdict == "inconclusive"


def test_an_attribute_that_the_copy_lacks_is_never_ignored(tmp_path, monkeypatch):
    monkeypatch.setitem(OPERATORS, "Elu", lambda values: functional.elu(values))
    result = attacked(written(tmp_path, after=[make_node("Elu", ["z"], ["out"], alpha=1.0)]), queries=10)
    assert "lacks the attribute alpha of its operator Elu" in notes_of(result)


def with_external_data(folder):
    folder.mkdir(parents=True)
    path = written(folder)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="toy.data", size_threshold=100)
    return path


def test_weights_behind_a_link_into_a_cache_are_read(tmp_path):
    with_external_data(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name, blob in (("toy.onnx", "a1"), ("toy.data", "b2")):
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob)
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{blob}")
    result = attacked(str(tmp_path / "snapshot" / "toy.onnx"))
    assert right(result, "worst-case", EPS).tolist() == survives(*TOY, EPS).tolist()


@pytest.mark.parametrize("location", ["../toy.data", "absolute", "link.data"])
def test_a_file_cannot_have_data_read_from_outside_its_folder(location, tmp_path):
    path = with_external_data(tmp_path / "model")
    (tmp_path / "model" / "toy.data").rename(tmp_path / "toy.data")
    (tmp_path / "model" / "link.data").symlink_to(tmp_path / "toy.data")
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = (
        str(tmp_path / "toy.data") if location == "absolute" else location
    )
    (tmp_path / "model" / "toy.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="folder"):
        attacked(path)


def test_a_file_can_be_a_surrogate(tmp_path):
    def service(images):
        return TOY[0](torch.from_numpy(images)).argmax(dim=1)

    result = robust_cusp.sweep(
        service, TOY[1:], EPS, queries=30, surrogate=written(tmp_path, **ODD_FILES["flat, channels last"])
    )
    assert right(result, "worst-case", EPS).tolist() == survives(*TOY, EPS).tolist()
