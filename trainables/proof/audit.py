"""Decides when a model's levers must prove themselves. Until they have, the real call runs without them."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from scalesweep.trainables.hooks.patcher import Function, Patches
from scalesweep.trainables.proof import residuals
from scalesweep.trainables.proof.step import Step
from scalesweep.trainables.training import batches, rerun
from scalesweep.trainables.training.model import Call, Layer, Model, Order
from scalesweep.trainables.training.tally import reason
from scalesweep.trainables.training.training import Training

_NAME = "audit"
_FIRST_STEPS = 8  # of a timed trial, which are never in its window
_LOSS_EVERY = 64  # backward passes; reading the loss waits for the card
_ROUND = 16  # calls; every regular audit falls on a multiple
_FALL = 0.75  # of what was left to learn at an audit. After that, rounding that was harmless may no longer be
_SPARE, _CALLS_PER_SPARE = 2, 8192  # audits for states that differ only in their numbers


@dataclass
class _History:
    calls: int = 0
    spent: int = 0  # of the spare audits
    outlines: set[int] = field(default_factory=set)
    due_below: float = math.inf  # a loss
    errors: list[float] = field(default_factory=list)  # the least that each of its regressions has had in an audit


def _suspicion(layer: Layer) -> tuple[bool, bool]:
    """Layers are added one by one to find the guilty. A recording comes after all that it records."""
    return layer.is_frozen, layer.order is Order.GRAPHS


def _weight(step: Step) -> float:
    """Of a model's calls in one pass, the one that moves the loss most is audited. Ranks must choose alike."""
    seeds = [each for each in step.seeds if each is not None and each.layout is torch.strided and not each.is_nested]
    return 0 if step.model.has_peers else sum(float(each.abs().nansum()) for each in seeds)


class Auditor:
    def __init__(self, training: Training) -> None:
        self._training = training
        self._pending: list[Step] = []
        self._backwards = 0
        self._is_signed = False  # the loss has been negative

    @contextlib.contextmanager
    def auditing(self) -> Iterator[None]:
        with Patches() as patches, self._training.models.layered(Layer(_NAME, Order.AUDIT, self._call)):
            patches.add(self._training.steps.around_backward, self._backward)
            yield

    def _is_due(self, model: Model, history: _History) -> bool:
        training, state, calls = self._training, model.state, history.calls - 1
        if training.audit_every is None and training.tally.count > _FIRST_STEPS:
            return False
        if state and state.written is None and not model.has_peers:  # ranks must audit alike
            is_known = (outline := state.outline()) in history.outlines
            if model.has_changed() and (not is_known or history.spent < _SPARE + calls / _CALLS_PER_SPARE):
                history.spent, model.is_proven = history.spent + is_known, False
            history.outlines.add(outline)
        if training.is_audit_due(calls):
            model.is_proven = False
        return not model.is_proven

    def _call(self, model: Model, inner: Call, module: Any, args: Any, kwargs: Any) -> Any:
        if "_is_replica" in module.__dict__ and any(each.device != model.device for each in batches.tensors(args)):
            return (inner if model.is_proven else model.plain)(module, args, kwargs)  # the first card stands for all
        history, state = model.notes.get(_NAME) or model.notes.setdefault(_NAME, _History()), model.state
        history.calls = calls = history.calls + 1
        is_usual = model.is_proven and calls % _ROUND != 1 and (state is None or state.written is not None)
        if is_usual or not self._is_due(model, history):
            return inner(module, args, kwargs)
        step = Step(model, args, kwargs)
        step.listen(output := model.plain(module, args, kwargs))
        for layer in model.layers:
            if layer.learn and module is model.inner:
                layer.learn(model, output)
        self._pending = [*self._pending[-7:], step]
        return output

    def _backward(self, inner: Function, tensors: Any, *args: Any, **kwargs: Any) -> None:
        self._backwards += 1
        is_followed = self._training.audit_every and self._backwards % _LOSS_EVERY == 0
        found = residuals.of(tensors) if (self._pending or is_followed) and self._rounding() else []
        errors = [each.size() for each in found]
        for each in found if self._pending else ():
            each.listen(tensors)
        inner(tensors, *args, **kwargs)
        if self._pending:
            steps = {step.model: step for step in sorted(self._pending, key=_weight) if step.is_complete()}
            self._pending = [step for step in self._pending if step.model not in steps]
            for step in steps.values():
                step.residuals = found
                self._audit(step, self._loss(tensors), errors)
        elif is_followed:
            self._follow_loss(tensors, errors)

    def _rounding(self) -> list[Model]:
        return [model for model in self._training.models.all if any(layer.bits for layer in model.layers)]

    def _loss(self, tensors: Any) -> float | None:
        roots = batches.tensors(tensors)
        if len(roots) != 1 or roots[0].numel() != 1:
            return None
        loss = float(roots[0].detach())
        self._is_signed |= loss < 0
        return loss if math.isfinite(loss) else None

    def _left(self, loss: float) -> float:
        """To learn. A signed loss is mostly a logarithm, as a likelihood or a PSNR is, in which one unit is much."""
        return max(1, loss, -loss / 10) if self._is_signed else loss

    def _note_loss(self, history: _History, loss: float, errors: list[float]) -> None:
        history.due_below = min(history.due_below, loss - _FALL * self._left(loss))
        history.errors = list(map(min, itertools.zip_longest(history.errors, errors, fillvalue=math.inf)))

    def _follow_loss(self, tensors: Any, errors: list[float]) -> None:
        for model in self._rounding():
            if (history := model.notes.get(_NAME)) and not model.has_peers and (loss := self._loss(tensors)):
                has_fallen = (now**2 < (1 - _FALL) * was**2 for now, was in zip(errors, history.errors, strict=False))
                if loss < history.due_below or any(has_fallen):
                    self._note_loss(history, loss, errors)
                    model.is_proven = False

    def _audit(self, step: Step, loss: float | None, errors: list[float]) -> None:
        """The step has been taken without levers, so one that fails here has not touched it."""
        model, tally = step.model, self._training.tally
        if model.module is None:
            return
        acting = set(tally.acting)
        with self._training.models.within():
            while (layers := sorted(model.layers[1:], key=_suspicion)) and (
                objection := self._objection(step, layers, loss)
            ):
                parts = (layers[:count] for count in range(1, len(layers)))
                found = ((part, why) for part in parts if (why := self._objection(step, part, loss)))
                guilty, objection = next(found, (layers, objection))
                model.refuse(guilty[-1].axis, objection)
                self._training.objections[guilty[-1].axis] = objection
        tally.acting, model.is_proven, self._training.is_preparing = acting, True, True
        if loss and (history := model.notes.get(_NAME)):
            self._note_loss(history, loss, errors)

    def _objection(self, step: Step, layers: list[Layer], loss: float | None) -> str | None:
        model, objection = step.model, None
        if rerun.is_sharded(model.inner):
            return "a step of a sharded model cannot be run again to check it"
        model.know_state()
        try:
            self._training.audited.append(step.compare(layers, loss and self._left(loss)))
        except Exception as error:
            objection = f"in a check of one step, {reason(error)}"
        if model.has_peers:
            dist.all_reduce(failures := torch.tensor(float(bool(objection)), device=model.device))
            objection = objection or ("a step failed its check on another rank" if failures else None)
        return objection
