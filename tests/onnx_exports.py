"""Small networks of the usual families, and the ONNX files that users make of them."""

import onnx
import onnxruntime
import timm
import torch
import torchvision
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16
from timm.models import ConvNeXt, ResNet, SwinTransformer, VisionTransformer
from timm.models.resnet import BasicBlock

SIDE, CLASSES = 32, 5
FAMILIES = {
    "ResNet": lambda: ResNet(BasicBlock, (1, 1, 1, 1), channels=(8, 8, 16, 16), num_classes=CLASSES),
    "MobileNetV3": lambda: torchvision.models.mobilenet_v3_small(num_classes=CLASSES, width_mult=0.25),
    "EfficientNet": lambda: timm.create_model("test_efficientnet", num_classes=CLASSES),
    "ConvNeXt": lambda: ConvNeXt(depths=(1, 1, 1, 1), dims=(8, 8, 16, 16), ls_init_value=1, num_classes=CLASSES),
    "ViT": lambda: VisionTransformer(SIDE, 8, embed_dim=16, depth=2, num_heads=2, num_classes=CLASSES),
    "Swin": lambda: SwinTransformer(
        SIDE, 4, embed_dim=8, depths=(2, 1), num_heads=(1, 2), window_size=4, num_classes=CLASSES
    ),
    "Swin of torchvision": lambda: torchvision.models.SwinTransformer(
        [4, 4], 8, [2, 1], [1, 2], [4, 4], num_classes=CLASSES
    ),
}


def of_family(name):
    """With random weights everywhere, so that no branch is switched off and no two tensors are equal."""
    torch.manual_seed(0)
    model = FAMILIES[name]().eval()
    for weight in model.parameters():
        spread = 0.1 if weight.ndim == 1 else weight[0].numel() ** -0.5
        weight.data = (weight.data == 1) + spread * torch.randn_like(weight)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.weight.data.uniform_(0.8, 1.5)
    return model


def exported(model, example, path, any_batch=True, **options):
    if options.setdefault("dynamo", False):
        options["dynamic_shapes"] = ({0: "batch"},) if any_batch else None
    else:
        options["dynamic_axes"] = {"images": {0: "batch"}} if any_batch else None
    torch.onnx.export(model.eval(), (example,), path, input_names=["images"], verbose=False, **options)
    return str(path)


def optimised(path, level="EXTENDED"):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_ENABLE_{level}")
    options.optimized_model_filepath, options.log_severity_level = f"{path}-{level}.onnx", 4
    onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return options.optimized_model_filepath


def in_float16(path, keep_io_types=True):
    onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=keep_io_types), f"{path}-16.onnx")
    return f"{path}-16.onnx"


def quantised(path, images, form, reduce_range=True):
    name, target = onnx.load(path).graph.input[0].name, f"{path}-{form}.onnx"
    batches = iter([{name: image.numpy()} for image in images.split(1)])
    if form == "dynamic":
        quantization.quantize_dynamic(path, target, weight_type=quantization.QuantType.QUInt8)
    else:
        reader = type("Reader", (), {"get_next": lambda _: next(batches, None)})()
        options = {"quant_format": quantization.QuantFormat[form], "per_channel": True, "reduce_range": reduce_range}
        quantization.quantize_static(path, target, reader, activation_type=quantization.QuantType.QUInt8, **options)
    return target
