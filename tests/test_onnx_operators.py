"""The copy's operators, against the node tests that ONNX generates, and against onnxruntime."""

import warnings
from functools import cache
from itertools import product

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

from robust_cusp.models.loading.onnx import nodes
from robust_cusp.models.loading.onnx.graph import Graph, Scope
from robust_cusp.models.loading.onnx.operators.common import Unsupported, from_array
from robust_cusp.models.loading.onnx.operators.table import OPERATORS

ORDINARY_TYPES = ("float32", "float16", "float64", "bool", "int8", "uint8", "int16", "uint16", "int32", "int64")
NOT_FOR_INFERENCE = ("training_dropout", "training_mode")
BEYOND_FLOAT32 = ("test_log1p_near_negative_one_float64",)


def as_arrays(values):
    return [numpy_helper.to_array(one) if isinstance(one, TensorProto) else one for one in values]


@cache
def standard_cases():
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    return [
        (case, inputs, outputs)
        for case in cases
        for inputs, outputs in [map(as_arrays, case.data_sets[0])]
        if all(
            isinstance(one, np.ndarray | np.generic) and one.dtype.name in ORDINARY_TYPES for one in inputs + outputs
        )
        and not any(words in case.name for words in (*NOT_FOR_INFERENCE, *BEYOND_FLOAT32))
    ]


def ours(model, inputs):
    names = [[one.name for one in values] for values in (model.graph.input, model.graph.output)]
    graph = Graph(model.graph, Scope.of(model, rounds=True), *names)
    return [one.numpy() for one in graph(*(from_array(np.asarray(one)) for one in inputs))]


def of_onnxruntime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {one.name: values for one, values in zip(model.graph.input, inputs, strict=True)})


def are_close(found, wanted, tolerance):
    return all(
        one.shape == other.shape
        and np.allclose(one.astype(float), other.astype(float), 1e-3, tolerance, equal_nan=True)
        for one, other in zip(found, wanted, strict=True)
    )


def test_every_node_test_of_our_operators_passes_and_the_others_are_refused():
    passed, failed, as_onnxruntime = set(), [], []
    for case, inputs, outputs in standard_cases():
        kinds = {nodes.kind_of(node) for node in nodes.all_nodes(case.model.graph.node)}
        try:
            found = ours(case.model, inputs)
        except Unsupported as lack:
            assert not kinds <= OPERATORS.keys(), (case.name, lack)
            continue
        if are_close(found, outputs, 1e-2 if any(one.dtype == np.float16 for one in inputs + outputs) else 1e-5):
            passed |= kinds
        else:  # where onnxruntime departs from the standard, the copy must follow it, since it is the judge
            case.model.opset_import[0].version, case.model.ir_version = 19, 9
            (as_onnxruntime if are_close(found, of_onnxruntime(case.model, inputs), 1e-5) else failed).append(case.name)
    assert failed == [] and len(as_onnxruntime) <= 3, as_onnxruntime
    assert passed >= {"Resize", "Conv", "ScatterND", "QuantizeLinear", "If", "Attention", "GroupNormalization"}


def one_node(kind, inputs, version=21, **attributes):
    """The first input is fed, and the others are constants."""
    domain, _, operator = kind.rpartition(".")
    names = ["" if one is None else f"input{number}" for number, one in enumerate(inputs)]
    fed = helper.make_tensor_value_info(names[0], helper.np_dtype_to_tensor_dtype(inputs[0].dtype), None)
    constants = [
        numpy_helper.from_array(np.asarray(one), name) for name, one in zip(names, inputs, strict=True) if name
    ][1:]
    node = helper.make_node(operator, names, ["output"], domain=domain, **attributes)
    graph = helper.make_graph([node], kind, [fed], [onnx.ValueInfoProto(name="output")], constants)
    opsets = [helper.make_opsetid("", version), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def assert_as_onnxruntime(kind, inputs, tolerance=1e-4, **more):
    model = one_node(kind, inputs, **more)
    assert are_close(ours(model, inputs[:1]), of_onnxruntime(model, inputs[:1]), tolerance), more


def floats(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def levels(*shape, most=255, kind=np.uint8):
    return np.random.default_rng(shape).integers(0, most + 1, shape).astype(kind)


TRANSFORMATIONS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
@pytest.mark.parametrize("scales", [(1, 1, 0.7, 0.7), (1, 1, 2, 1.5), (1, 1.3, 0.5, 1), (1, 1, 3, 0.1)], ids=str)
def test_resize(transformation, scales):
    methods = [{"mode": "nearest", "nearest_mode": how} for how in ("floor", "ceil", "round_prefer_floor")]
    methods += [{"mode": "linear"}] + [{"mode": "cubic", "cubic_coeff_a": -0.5}] * (scales[1] == 1)
    for method in methods:
        inputs = [floats(2, 5, 9, 10), None, np.float32(scales)]
        assert_as_onnxruntime("Resize", inputs, coordinate_transformation_mode=transformation, **method)


@pytest.mark.parametrize(("kind", "opset"), [("Upsample", 9), ("Resize", 10)])
def test_resize_in_its_old_forms(kind, opset):
    for mode, scale in product(("nearest", "linear"), (2, 1.5, 0.7 if kind == "Resize" else 3)):
        assert_as_onnxruntime(kind, [floats(1, 2, 7, 8), np.float32([1, 1, scale, scale])], version=opset, mode=mode)


@pytest.mark.parametrize("kind", [kind for kind in OPERATORS if kind.startswith("Reduce")])
def test_reductions_with_their_axes_as_an_attribute(kind):
    assert_as_onnxruntime(kind, [np.abs(floats(2, 3, 4))], version=11, axes=[1], keepdims=0)


@pytest.mark.parametrize("seed", range(12))
def test_windows(seed):
    draw = np.random.default_rng(seed).integers
    sliding = {
        "kernel_shape": draw(2, 4, 2),
        "strides": draw(1, 4, 2),
        "dilations": draw(1, 3, 2),
        "pads": draw(0, 2, 4),
    }
    maps, sliding = floats(2, 4, 9, 10), {name: values.tolist() for name, values in sliding.items()}
    for kind in ("Conv", "ConvTranspose"):
        assert_as_onnxruntime(kind, [maps, floats(4, 2, *sliding["kernel_shape"]), floats(4)], group=2, **sliding)
    assert_as_onnxruntime("MaxPool", [maps], ceil_mode=seed % 2, **sliding)
    assert_as_onnxruntime("AveragePool", [maps], ceil_mode=seed % 2, count_include_pad=seed // 2 % 2, **sliding)


SCALE, ZERO, TOKENS = np.float32(0.02), np.uint8(120), floats(2, 5, 32)
MAPS = [levels(2, 4, 6, 6), SCALE, ZERO]
OF_ONNXRUNTIME = [
    ("Attention", [TOKENS, floats(32, 48) / 5, floats(48)], {"num_heads": 2}),
    ("BiasGelu", [TOKENS, floats(32)], {}),
    ("DynamicQuantizeMatMul", [TOKENS, levels(32, 6, most=60), floats(6), levels(6, most=60), floats(6)], {}),
    ("FastGelu", [TOKENS, floats(32)], {}),
    ("FusedConv", [floats(1, 2, 5, 5), floats(3, 2, 3, 3)], {"activation": "Clip", "activation_params": [-1.0, 2.0]}),
    ("FusedGemm", [floats(3, 4), floats(4, 2)], {"activation": "LeakyRelu", "activation_alpha": 0.3}),
    ("FusedMatMul", [floats(5, 2, 32), TOKENS], {"transBatchA": 1, "transB": 1, "alpha": 0.5}),
    ("MatMulNBits", [TOKENS, levels(6, 2, 8), floats(12) / 9], {"K": 32, "N": 6, "bits": 4, "block_size": 16}),
    ("MatMulNBits", [TOKENS, levels(6, 1, 16), floats(6), levels(6)], {"K": 32, "N": 6, "bits": 4, "block_size": 32}),
    ("MultiHeadAttention", [TOKENS, floats(2, 7, 32), -floats(2, 7, 32), floats(96)], {"num_heads": 4, "scale": 0.3}),
    ("QLinearAdd", [*MAPS, levels(6), SCALE, ZERO, 2 * SCALE, ZERO], {}),
    ("QLinearAveragePool", [*MAPS, SCALE, ZERO], {"kernel_shape": [2, 2], "channels_last": 1}),
    ("QLinearGlobalAveragePool", [*MAPS, SCALE, ZERO], {"channels_last": 1}),
    ("QLinearLeakyRelu", [*MAPS, SCALE, ZERO], {"alpha": 0.2}),
    ("QLinearSoftmax", [*MAPS, np.float32(1 / 256), np.uint8(0)], {"axis": 1, "opset": 13}),
    ("QuickGelu", [TOKENS], {"alpha": 1.0}),
    ("SkipLayerNormalization", [TOKENS, TOKENS[::-1] / 2, floats(32), -floats(32), floats(32) / 3], {}),
    ("SkipSimplifiedLayerNormalization", [TOKENS, TOKENS[::-1] / 2, floats(32)], {"epsilon": 0.1}),
]


@pytest.mark.parametrize(("kind", "inputs", "attributes"), OF_ONNXRUNTIME, ids=[row[0] for row in OF_ONNXRUNTIME])
def test_onnxruntimes_own_operators(kind, inputs, attributes):
    assert_as_onnxruntime(f"com.microsoft.{kind}", inputs, 1 if kind.startswith("QLinear") else 1e-3, **attributes)


@pytest.mark.parametrize("kind", [TensorProto.INT8, TensorProto.INT4, TensorProto.UINT4])
def test_weights_that_are_quantised_in_blocks(kind):
    constants = [
        helper.make_tensor(name, kind, one.shape, one.flatten())
        for name, one in (("levels", levels(10, 3, most=7)), ("zero", levels(3, 3, most=7)))
    ]
    steps = [
        helper.make_node("DequantizeLinear", ["levels", "scale", "zero"], ["weight"], axis=0, block_size=4),
        helper.make_node("MatMul", ["x", "weight"], ["y"]),
    ]
    model = one_node("Identity", [floats(2, 10)])
    model.graph.input[0].name, model.graph.output[0].name = "x", "y"
    model.graph.ClearField("node")
    model.graph.node.extend(steps)
    model.graph.initializer.extend([*constants, numpy_helper.from_array(floats(3, 3), "scale")])
    assert are_close(ours(model, [floats(2, 10)]), of_onnxruntime(model, [floats(2, 10)]), 1e-5)


@pytest.mark.parametrize("kind", [kind for kind in OPERATORS if "." not in kind])
def test_no_operator_ignores_an_attribute(kind):
    case = next(
        (case for case in standard_cases() if [node.op_type for node in case[0].model.graph.node] == [kind]), None
    )
    model = onnx.ModelProto.FromString(
        (case[0].model if case else one_node(kind, [floats(2), floats(2)])).SerializeToString()
    )
    model.graph.node[0].attribute.append(helper.make_attribute("unheard_of", 1))
    with pytest.raises((Unsupported, TypeError), match="unheard_of"):
        ours(model, case[1] if case else [floats(2)])
