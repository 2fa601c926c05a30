"""Running a tape again on shadows of its values: float tensors that keep their gradient whatever the model did."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from robust_cusp.models.views.repairs import stand_ins
from robust_cusp.models.views.repairs.bridges import best_bridge, is_picture
from robust_cusp.models.views.repairs.causes import Cause
from robust_cusp.models.views.repairs.quantised import float_twin, is_quantised
from robust_cusp.models.views.repairs.tape import Key, Step, Tape, Value, key_of, mapped
from robust_cusp.runtime.devices import is_device_fault

LAYERS = ("conv", "mkldnn_conv", "linear", "addmm", "mm", "bmm", "matmul", "cdist", "euclidean_dist")
_POSITIONS = {"index", "indices", "mask", "condition", "attn_mask"}
_MOST_SOURCES = 12
# Shares of the variance that a bridge may leave unexplained, and the share below which it would change nothing.
_WHERE_LOST, _WHERE_KEPT, _EXACT = 0.75, 0.5, 1e-11


@dataclass(frozen=True)
class Mends:
    """Those that can also spoil a sound gradient. Rounding, quantised layers and lost values are always mended."""

    ripples: bool = False
    thresholds: bool = False
    bypass: bool = False
    width: float = stand_ins.WIDTHS[0]
    """Of the smooth steps that stand in for thresholds."""
    fitted: dict[Any, Any] = field(default_factory=dict, compare=False)
    """What the first pass settled."""


class Shadow(NamedTuple):
    tensor: Tensor
    causes: frozenset[Cause] = frozenset()


def straight_through(real: Tensor, stand_in: Tensor) -> Tensor:
    """The value of the one, with the gradient of the other."""
    return real + (stand_in - stand_in.detach()).nan_to_num(0, 0, 0)


class Replay:
    def __init__(self, tape: Tape, inputs: Sequence[Tensor], mends: Mends, smooth: bool, softness: float = 0.0) -> None:
        """The first input is the images. With `smooth`, stand-ins give the values too, and not only the gradient."""
        self.tape, self.images, self.mends, self.smooth = tape, inputs[0], mends, smooth
        self.width = stand_ins.annealed_width(mends.width, softness)
        self.shadows: dict[Key, Shadow] = {key_of(tensor): Shadow(tensor) for tensor in inputs}
        self.lost: dict[int, Cause] = {}
        self.done, self.visits = 0, Counter[Any]()

    def run(self, until: int) -> None:
        """Up to the step of this number, from where it last stopped."""
        while self.done < until:
            self._take(self.tape.steps[self.done])
            self.done += 1

    def final(self, tensor: Tensor) -> Shadow | None:
        """The shadow of a tensor that the pass returned."""
        self.run(len(self.tape.steps))
        return self.shadow_of(Value(tensor, key_of(tensor), True, None))

    def shadow_of(self, value: Value) -> Shadow | None:
        """None if no gradient leads from it to the inputs."""
        shadow, tensor = self.shadows.get(value.key), value.tensor
        if shadow and shadow.tensor.requires_grad:
            return shadow
        is_whole = self.tape.last_write.get(value.storage, -1) < self.done
        if value.storage not in self.lost or not is_whole or tensor.ndim < 2 or len(tensor) != len(self.images):
            return None
        earlier = [one for one in reversed(self.shadows.values()) if one.tensor.requires_grad]
        alike = [
            one for one in earlier if one.tensor.shape[:1] == tensor.shape[:1] and one.tensor.numel() == tensor.numel()
        ]
        # A crop has another size, and the last value before it may have its colours last.
        pictures = [one for one in earlier if is_picture(one.tensor) and len(one.tensor) == len(tensor)]
        sources = [*alike[:_MOST_SOURCES], earlier[-1], *pictures[:1]]
        return self._bridged(value, sources, self.lost[value.storage], _WHERE_LOST)

    def _remember(self, work: Callable[[], Any], *what: Any) -> Any:
        self.visits[what] += 1
        if (key := (*what, self.visits[what])) not in self.mends.fitted:
            self.mends.fitted[key] = work()
        return self.mends.fitted[key]

    def _bridged(self, value: Value, sources: list[Shadow], cause: Cause, most_unexplained: float) -> Shadow | None:
        real, tensors = value.as_float(), [source.tensor for source in sources]
        bridge = self._remember(lambda: best_bridge(tensors, real, most_unexplained), cause.kind, real.shape[1:])
        if not bridge or (cause.kind == "purified" and bridge.unexplained < _EXACT):
            return None
        shadow = Shadow(self._mended(real, bridge(tensors, real)), sources[bridge.source].causes | {cause})
        self.shadows[value.key] = shadow
        return shadow

    def _mended(self, real: Tensor, stand_in: Tensor) -> Tensor:
        return stand_in if self.smooth else straight_through(real, stand_in)

    def _take(self, step: Step) -> None:
        result = step.results[0]
        if step.name == "lift_fresh":
            self.shadows.pop(result.key, None)
            self.lost[result.storage] = Cause("foreign", step.place)
            return
        for value in step.inputs if self.mends.bypass and step.name.startswith(LAYERS) else ():
            shape, size = value.tensor.shape, self.images.shape
            if value.varies and shape[0] == size[0] and (is_picture(value.tensor) or shape.numel() == size.numel()):
                self._bridged(value, [Shadow(self.images)], Cause("purified", step.place), _WHERE_KEPT)
        live = {value: shadow for value in step.inputs if (shadow := self.shadow_of(value))}
        made, causes = self._again(step) if any(value.key in self.shadows for value in step.inputs) else ([], set())
        for value, shadow in live.items():
            causes |= shadow.causes | ({Cause("off", step.place)} if step.gradients_off else set())
            causes |= set() if value.detached_at is None else {Cause("detached", value.detached_at)}
        lost = [self.lost[one.storage] for one in step.inputs if one.storage in self.lost and one not in live]
        if lost:
            self.lost.setdefault(result.storage, lost[0])
        if any(tensor.requires_grad for tensor in made):
            for value, tensor in zip(step.results, made, strict=False):
                if tensor.requires_grad and tensor.shape == value.tensor.shape:
                    self.shadows[value.key] = Shadow(tensor, frozenset(causes))
            return
        is_mask_or_new = (
            result.tensor.dtype == torch.bool or step.name.endswith("_like") or step.name.startswith("new_")
        )
        if live and not is_mask_or_new and (result.is_real or result.tensor.shape == next(iter(live)).tensor.shape):
            self.lost[result.storage] = Cause("opaque", step.place)
        if (
            self.tape.last_write.get(result.storage, -1) >= self.done
        ):  # a buffer, which may yet be filled from the inputs
            own = made[0].copy_(result.as_float()) if made else result.as_float().clone()
            self.shadows[result.key] = Shadow(own)
        elif step.in_place:
            self.shadows.pop(result.key, None)

    def _again(self, step: Step) -> tuple[list[Tensor], set[Cause]]:
        """The step's results on the shadows, and what had to be mended. None, if it cannot be run on them."""
        arguments = {name: mapped(self._argument, Value, value) for name, value in step.arguments.items()}
        arguments.pop("out", None)
        first = next(iter(arguments))
        target = arguments[first]
        if step.in_place:  # on a copy, since the backward pass may need what the model overwrites
            arguments[first] = target.clone()
        try:
            kind, stand_in = self._stand_in(step, list(arguments.values()))
            if stand_in is None:
                made = self._plainly(step, arguments)
            else:
                made = self._mended(step.results[0].as_float(), stand_in) if stand_in.requires_grad else stand_in
            if (
                step.in_place
                and step.inputs[0].key in self.shadows
                and len(self.tape.views[step.inputs[0].storage]) > 1
            ):
                made = target.copy_(made) if step.inputs[0].key == step.results[0].key else made
        except Exception as error:  # any operator at all may come here
            if is_device_fault(error):
                raise
            return [], set()
        tensors = [one for one in (made if isinstance(made, list | tuple) else [made]) if isinstance(one, Tensor)]
        return tensors, set() if stand_in is None else {Cause(kind, step.place)}

    def _argument(self, value: Value) -> Tensor:
        if shadow := self.shadows.get(value.key):
            return shadow.tensor
        return value.as_float() if value.is_real else value.tensor.clone()

    def _stand_in(self, step: Step, arguments: list[Any]) -> tuple[str, Tensor | None]:
        def remember(work: Callable[[], Any]) -> Any:
            return self._remember(work, step.name, step.results[0].tensor.shape[1:])

        if is_quantised(step):
            return "quantised", float_twin(step, arguments, self.mends.fitted)
        if not isinstance(first := arguments[0], Tensor):
            return "", None
        if self.mends.ripples and (smooth := stand_ins.for_ripple(step, first, remember)) is not None:
            return "ripple", smooth
        if (
            self.mends.thresholds
            and (smooth := stand_ins.for_threshold(step, remember, self.width, *arguments)) is not None
        ):
            return "threshold", smooth
        if step.name in ("to", "to_copy") and step.results[0].tensor.dtype in (torch.float16, torch.bfloat16):
            return "precision", first.clone()
        return "rounding", stand_ins.for_rounding(step, *arguments)

    def _plainly(self, step: Step, arguments: dict[str, Any]) -> Any:
        real, first = step.results[0].tensor, next(iter(arguments.values()))
        if step.name in ("to", "to_copy", "clone"):
            return first.to(real.device, copy=True)
        if step.name in ("view", "unsafe_view"):  # a shadow may lie otherwise in memory
            return first.reshape(real.shape)
        for name in arguments.keys() & _POSITIONS:
            arguments[name] = mapped(lambda value: value.tensor.clone(), Value, step.arguments[name])
        if arguments.get("dtype"):
            arguments["dtype"] = torch.float32
        named = {one.name for one in step.operator._schema.arguments if one.kwarg_only}
        operator = step.operator.overloadpacket if "out" in step.arguments else step.operator
        leading = [value for name, value in arguments.items() if name not in named]
        return operator(*leading, **{name: arguments[name] for name in arguments.keys() & named})
