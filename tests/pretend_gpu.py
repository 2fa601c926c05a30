"""A device that computes on the CPU, but refuses what CUDA or MPS would."""

import warnings
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
import torch._dynamo  # which tabulates functions as it loads, and must not see the replacements below
from torch.overrides import TorchFunctionMode

CPU = torch.device("cpu")
WAITS = {"item", "tolist", "nonzero", "__bool__", "__int__", "__float__", "cpu"}
MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "grad", "backward", "_parse_to"}


def is_placed(tensor):
    return getattr(tensor.untyped_storage(), "placed", False)


def tensors(values):
    if isinstance(values, torch.Tensor):
        return [values]
    if isinstance(values, dict):
        values = list(values.values())
    return [tensor for value in values for tensor in tensors(value)] if isinstance(values, (list, tuple)) else []


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.placed = torch.device(device) != CPU
        return generator

    def __init__(self, device="cpu"):
        super().__init__()


class PretendGpu(TorchFunctionMode):
    """Every refusal is also kept in `errors`, since the product catches some."""

    def __init__(self, device):
        super().__init__()
        self.device, self.errors, self.waits, self.placed_operations = torch.device(device), [], 0, 0

    def refuse(self, error):
        self.errors.append(error)
        raise error

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        if name == "__get__":
            return self.attribute(function, args[0])
        if name in MAY_MIX:
            result = function(*args, **kwargs)
            for source, gradient in zip(tensors(args[1]), result, strict=True) if name == "grad" else ():
                self.place(gradient, is_placed(source))
            return result
        given = tensors((*args, *kwargs.values()))
        placed, target = any(map(is_placed, given)), kwargs.get("device")
        by_mask = name in ("__getitem__", "__setitem__") and any(one.dtype == torch.bool for one in tensors(args[1]))
        self.waits += placed and (name in WAITS or by_mask)
        if name == "to":
            copy = kwargs.pop("copy", False)
            target, dtype, _, layout = torch._C._nn._parse_to(*args[1:], **kwargs)
            target = (self.device if is_placed(args[1]) else CPU) if tensors(args[1:]) else target
            args, kwargs = args[:1], {"dtype": dtype, "copy": copy, "memory_format": layout or torch.preserve_format}
            placed = is_placed(args[0])
        elif name == "cpu":
            target = CPU
        elif placed:
            self.check(name, args, given)
        if target is not None:
            placed = torch.device(target) != CPU
            kwargs |= {"device": CPU} if "device" in kwargs else {}
        if kwargs.get("generator") is not None and getattr(kwargs["generator"], "placed", False) != placed:
            self.refuse(RuntimeError(f"{name}: the generator is on another device"))
        result = function(*args, **kwargs)
        if target is not None and given and isinstance(result, torch.Tensor) and is_placed(given[0]) != placed:
            result = result.clone()
        for made in tensors(result) if placed else ():
            self.place(made, True)
        self.placed_operations += placed
        return result

    def check(self, name, args, given):
        if name in ("numpy", "__array__"):
            self.refuse(TypeError(f"can't convert {self.device} device type tensor to numpy"))
        if name in ("__getitem__", "__setitem__") and is_placed(args[0]):
            # Indices may stay on the CPU, and so may what is written to a slice.
            given = tensors(args[2:]) if tensors(args[1]) else []
        elif name in ("__getitem__", "__setitem__") and not any(map(is_placed, tensors(args[1]))):
            given = []
        if any(tensor.ndim and not is_placed(tensor) for tensor in given):
            self.refuse(RuntimeError(f"{name}: expected all tensors on one device, but found {self.device} and cpu"))

    def place(self, tensor, placed):
        if tensor is not None and placed:
            if tensor.dtype == torch.float64 and self.device.type == "mps":
                self.refuse(TypeError("Cannot convert a MPS Tensor to float64 dtype"))
            tensor.untyped_storage().placed = True

    def attribute(self, getter, tensor):
        name, value = getter.__self__.__name__ if hasattr(getter.__self__, "__name__") else "", getter(tensor)
        if name == "grad":
            self.place(value, is_placed(tensor))
        own = {"device": self.device, "is_cpu": False, f"is_{self.device.type}": True}
        return own[name] if name in own and is_placed(tensor) else value


@contextmanager
def pretend_gpu(device, memory=2**34):
    answers = {
        "torch.Generator": Generator,
        "torch.cuda.get_device_name": lambda device: "Pretend GPU",
        "torch.cuda.get_device_properties": lambda device: SimpleNamespace(total_memory=memory),
        "torch.cuda.is_bf16_supported": lambda **_: False,
        "robust_cusp.training.loop.Graphed": lambda step, device: step,
        "torch.mps.get_rng_state": torch.get_rng_state,
        "torch.mps.set_rng_state": torch.set_rng_state,
        "torch.mps.manual_seed": torch.default_generator.manual_seed,
    }
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(mock.patch(name, answer))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".*autocast")
        yield stack.enter_context(PretendGpu(device))
