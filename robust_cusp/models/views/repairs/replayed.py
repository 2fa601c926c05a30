"""Repairs that record a model's pass and replay it."""

from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from robust_cusp.models.model import Model
from robust_cusp.models.output import Output
from robust_cusp.models.views.repairs.causes import Cause
from robust_cusp.models.views.repairs.readout import feature_step, fitted_readout
from robust_cusp.models.views.repairs.repair import Repair
from robust_cusp.models.views.repairs.replay import Mends, Replay, Shadow, straight_through
from robust_cusp.models.views.repairs.stand_ins import WIDTHS
from robust_cusp.models.views.repairs.tape import Tape, key_of, recorded
from robust_cusp.models.views.repairs.taps import Heads, Neighbours, Tap, width
from robust_cusp.runtime.devices import unless_it_fails


@dataclass(frozen=True)
class Replayed(Repair):
    tap: Tap | None
    """What is climbed in place of the output, if it can be found."""
    mends: Mends = field(default_factory=Mends)

    def guided(self, model: Model, images: Tensor, located: bool = False) -> tuple[Output, frozenset[Cause]]:
        needs_gradient = images.requires_grad and torch.is_grad_enabled()
        if not (self.tap or needs_gradient or self.smooth):
            return model(images), frozenset()
        output, tape = recorded(partial(model, images.detach()), [images], located)
        if not (needs_gradient or self.smooth):
            tapped = self._tapped(tape, output, None)
            return replace(output, evidence=tapped.tensor if tapped else output.evidence), frozenset()

        model.tally.forward += len(images)
        with torch.enable_grad():
            root = images if needs_gradient else images.detach().requires_grad_()
            replay = Replay(tape, [root], self.mends, self.smooth, self.softness)
            climbed, causes = (
                self._tapped(tape, output, replay) or replay.final(output.ranking) or Shadow(output.ranking)
            )
            if not needs_gradient:
                return replace(output, evidence=climbed.detach()), causes

            def with_gradient(real: Tensor) -> Tensor:
                shadow = replay.final(real) if real.is_floating_point() else None
                return straight_through(real.detach(), shadow.tensor) if shadow else real.detach()

            mended = output.map_all(with_gradient)
            logits = mended.logits if mended.logits.requires_grad else straight_through(output.logits, climbed)
        return replace(mended, logits=logits, evidence=climbed, images=images), causes

    def _tapped(self, tape: Tape, output: Output, replay: Replay | None) -> Shadow | None:
        if not (self.tap and (numbers := self.tap.steps(tape, *output.logits.shape))):
            return None
        results, causes = [], frozenset[Cause]()
        for number in numbers:
            value = tape.steps[number].results[0]
            if replay:
                replay.run(number + 1)
            shadow = (replay and replay.shadow_of(value)) or Shadow(value.as_float())
            results.append(shadow.tensor.to(output.logits.device, copy=True))
            causes |= shadow.causes
        if len(numbers) > 1 or value.key != key_of(output.ranking) or tape.last_write.get(value.storage, 0) > number:
            causes |= {Cause(self.tap.cause, next((step.place for step in tape.steps[number + 1 :] if step.place), ""))}
        logits = self.tap.logits(results, tape, output, self.smooth)
        return None if logits is None else Shadow(logits, causes)


def looks_plain(model: Model, images: Tensor, bypass: bool = True) -> bool:
    """Whether its pass holds nothing that any repair would change."""
    boldest = Replayed(heads := Heads(), Mends(ripples=True, thresholds=True, bypass=bypass))
    with torch.enable_grad():
        output, causes = boldest.guided(model, images[: 1 if model.one_at_a_time else 2].detach().requires_grad_())
    return not causes and output.ranking.requires_grad and heads.signs == {1: [1]}


def _kinds_met(model: Model, images: Tensor, tap: Tap | None) -> set[str]:
    """Whether a pass holds ripples and thresholds, since each repair in a race costs passes."""
    with unless_it_fails(), torch.enable_grad():
        bold = Replayed(tap, Mends(ripples=True, thresholds=True))
        return {cause.kind for cause in bold.guided(model, images.detach().requires_grad_())[1]}
    return {"ripple", "threshold"}


def replayed_repairs(model: Model, images: Tensor, bypass: bool) -> list[Repair]:
    """The most cautious first. Each is fitted on the first images that it is given. Only with `bypass` do any bridge
    a part that has a gradient."""
    few = images[: 1 if model.one_at_a_time else len(images)]
    output, tape = recorded(partial(model, few), [few])
    found = ((tap, shadow) for tap in (Heads(), Neighbours()) if (shadow := Replayed(tap)._tapped(tape, output, None)))
    tap: Tap | None
    tap, shadow = next(found, (None, None))
    if tap is None and (number := feature_step(tape, *output.logits.shape)) is not None:
        tap = fitted_readout(model, images, width(tape.steps[number].results[0]))
    loops = len(few) > 1 and len(Heads().steps(tape, *output.logits.shape)) >= len(few)
    if shadow and not shadow.causes:  # the output is that head, and reading it needs no tape
        tap = None
    seen = _kinds_met(model, few[:2], tap)
    repairs = [Replayed(tap), Replayed(None)] if isinstance(tap, Heads) else [Replayed(None), Replayed(tap)]
    if tap is None:
        repairs.pop()
    if "ripple" in seen:
        repairs.append(Replayed(tap, Mends(ripples=True)))
    repairs.append(Replayed(tap, Mends(ripples=True), smooth=True))
    repairs += [Replayed(Heads(chosen), Mends(ripples=True)) for chosen in (slice(1), slice(-1, None))]
    if "threshold" in seen:
        repairs += [Replayed(tap, Mends(ripples=True, thresholds=True, width=share)) for share in WIDTHS]
    repairs += [Replayed(tap, Mends(ripples=True, bypass=True), smooth=smooth) for smooth in (False, True)]
    repairs = [replace(repair, singly=model.one_at_a_time) for repair in repairs]
    if loops:
        repairs += [Replayed(Heads(), Mends(ripples=True, bypass=bridges), singly=True) for bridges in (False, True)]
    return [repair for repair in repairs if bypass or not repair.mends.bypass]
