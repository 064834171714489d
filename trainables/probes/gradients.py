"""Charges the backward pass and the update to modules, and finds the gradients that are worked out for nothing."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Generator, Iterator
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.optim._functional import sparse_adam

from scalesweep.trainables.hooks.patcher import Function, Patches, around
from scalesweep.trainables.live.run import Run
from scalesweep.trainables.probes.anatomy import Anatomy, Line, module_names
from scalesweep.trainables.probes.experiments import Cures
from scalesweep.trainables.training import graph, origins
from scalesweep.trainables.training.origins import Site
from scalesweep.trainables.vocabulary.parts import Part

_LARGE, _FEW_ROWS = 100_000, 0.1  # numbers in a table, and the share of its rows that one batch uses
_FELT = 0.03  # of the step. What its cure would gain on less is the host's noise
_LOPSIDED = 8  # a backward pass usually takes twice its forward pass
_TABLES = (nn.Embedding, nn.EmbeddingBag)
_made_at: dict[int, tuple[weakref.ref[nn.Module], Site | None]] = {}  # by id, since a module may define equality


def watch(run: Run) -> None:
    @around(nn.Module, "__init__")
    def construct(original: Function, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        if not is_dynamo_compiling() and not run.steps.count:
            # A module of the user's own begins where it is called for, and not in its own constructor.
            frames = [each for each in origins.stack() if not _is_constructing(each, module)]
            site = Site(frames[0].f_code.co_filename, frames[0].f_lineno) if frames else None
            key = id(module)
            _made_at[key] = weakref.ref(module, lambda _: _made_at.pop(key, None)), site


def _is_constructing(frame: Any, module: nn.Module) -> bool:
    return bool(frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is module)


def _site(module: nn.Module) -> Site | None:
    return _made_at[id(module)][1] if id(module) in _made_at else None


class Gradients:
    def __init__(self, run: Run) -> None:
        self.sites: dict[str, Site | None] = {}  # these three by kind of finding
        self.details: dict[str, str] = {}
        self.fractions: dict[str, dict[Part, float]] = {}  # of the backward pass and of the update
        self.by_module: dict[Part, dict[str | None, float]] = {}  # likewise
        self._run, self._names = run, module_names(run)
        self._modules = [module for model in run.models.all for module in model.inner.modules()]
        self._sizes: dict[torch.Tensor, int] = {}  # of the weights' dense gradients
        self._used: dict[torch.Tensor, float] = {}  # of a table's rows
        self._sparse: list[Any] = []
        self._unheld: list[torch.Tensor] = []

    def look(self) -> Generator[None, None, None]:
        tables = {module.weight for module in self._modules if isinstance(module, _TABLES)}

        def backward(inner: Function, losses: Any, *args: Any, **kwargs: Any) -> None:
            weights = [each for each in graph.leaves(losses) if isinstance(each, nn.Parameter)]
            inner(losses, *args, **kwargs)
            for weight in weights:
                if type(gradient := weight.grad) is torch.Tensor and not gradient.is_sparse:
                    self._sizes[weight] = gradient.numel()
                    if weight in tables and gradient.numel() >= _LARGE:
                        self._used[weight] = gradient.any(1).float().mean().item()

        with Patches() as patches:
            patches.add(self._run.steps.around_backward, backward)
            yield

    def judge(self, anatomy: Anatomy, sampled: dict[Part, float]) -> None:
        """`sampled` is how much of the step each part took."""
        optimizers = self._run.steps.optimizers
        held = {weight for each in optimizers for group in each.param_groups for weight in group["params"]}
        updated, backward = Counter[str | None](), Counter[str | None]()
        for module in self._modules:
            updated[self._names[id(module)]] += sum(self._sizes.get(own, 0) for own in _own(module) if own in held)
        for (_, name, _), ms in anatomy.backward.items():
            backward[name] += ms  # type: ignore[assignment]
        self.by_module = {Part.BACKWARD: _fractions(backward), Part.OPTIMIZER: _fractions(updated)}
        self._find_dense(sampled)
        if not self._sparse and sampled.get(Part.BACKWARD, 0) > 3 * sampled.get(Part.FORWARD, 0):
            self._find_lopsided(anatomy)
        if held.intersection(self._sizes):
            self._find_unheld(set(self._sizes) - held)

    def _fraction(self, modules: list[Any], part: Part) -> float:
        return sum(self.by_module[part].get(self._names[id(each)], 0) for each in modules)

    def _find_dense(self, sampled: dict[Part, float]) -> None:
        tables = [each for each in self._modules if isinstance(each, _TABLES) and each.weight in self._used]
        tables = [each for each in tables if self._used[each.weight] < _FEW_ROWS]
        fractions = {part: self._fraction(tables, part) for part in self.by_module}
        own = sum(fraction * sampled.get(part, 0) for part, fraction in fractions.items())
        if max(fractions.values()) > 0.25 and own > _FELT * sum(sampled.values()):
            largest = max(tables, key=lambda each: each.weight.numel())
            self._sparse, self.fractions["dense"], self.sites["dense"] = tables, fractions, _site(largest)
            rows = len(largest.weight)
            self.details["dense"] = (
                f"A step uses {self._used[largest.weight] * rows:,.0f} of the {rows:,} rows of "
                f"{self._names[id(largest)]}, but all of them get a gradient and an update."
            )

    def _find_lopsided(self, anatomy: Anatomy) -> None:
        if found := _lopsided(anatomy):
            line, fraction = found
            node = max((key for key in anatomy.backward if key[0] == line), key=anatomy.backward.__getitem__)[2]
            self.fractions["backward"], self.sites["backward"] = {Part.BACKWARD: fraction}, Site(*line)
            self.details["backward"] = f"Its backward pass takes far longer than the line itself, mostly in {node}."

    def confirm(self) -> Generator[None, None, None]:
        """In a single step, whatever operator loses its core seems slow."""
        if self._run.peers.agree(["backward" in self.sites])[0]:
            yield from (again := Anatomy(self._run)).take()
            yield  # in which the profiler's last event ends
            found = _lopsided(again)
            if "backward" in self.sites and not (found and Site(*found[0]) == self.sites["backward"]):
                del self.sites["backward"], self.fractions["backward"], self.details["backward"]

    def _find_unheld(self, weights: set[torch.Tensor]) -> None:
        sizes = {}
        for module in self._modules:
            trainable = [each for each in module.parameters() if each.requires_grad and each in self._sizes]
            if trainable and weights.issuperset(trainable):
                sizes[id(module)] = sum(map(self._sizes.__getitem__, trainable)), module
        if sizes:
            largest = max(sizes.values(), key=lambda pair: pair[0])[1]
            self._unheld, self.sites["unfrozen"] = list(weights), _site(largest)
            self.details["unfrozen"] = (
                f"Weights that no optimizer has get gradients, most of them in {self._names[id(largest)]}."
            )

    def cures(self) -> Cures:
        return {"dense": self._sparsely if self._sparse else None, "unfrozen": self._frozen if self._unheld else None}

    @contextlib.contextmanager
    def _sparsely(self) -> Iterator[None]:
        """The rows that were used are updated here, since the script's optimizer may take no sparse gradient."""

        def backward(inner: Function, *args: Any, **kwargs: Any) -> None:
            inner(*args, **kwargs)
            for weight in (table.weight for table in self._sparse):
                if weight.grad is not None:
                    self._update(weight)
                weight.grad = None

        with Patches() as patches:
            for table in self._sparse:
                table.weight.grad = None
                patches.set(table, "sparse", True)
            patches.add(self._run.steps.around_backward, backward)
            yield

    def _update(self, weight: Any) -> None:
        """By SparseAdam's arithmetic where the script has Adam, and else by SGD's."""
        state: Any = next((each.state[weight] for each in self._run.steps.optimizers if weight in each.state), {})
        if "exp_avg_sq" in state and "exp_avg" in state:
            moments = [state["exp_avg"]], [state["exp_avg_sq"]]
            sparse_adam(
                [weight.data], [weight.grad], *moments, [1], eps=1e-8, beta1=0.9, beta2=0.999, lr=0, maximize=False
            )
        else:
            weight.data.add_(weight.grad, alpha=0)

    @contextlib.contextmanager
    def _frozen(self) -> Iterator[None]:
        for weight in self._unheld:
            weight.requires_grad_(False)
        yield
        for weight in self._unheld:
            weight.requires_grad_(True)


def _lopsided(anatomy: Anatomy) -> tuple[Line, float] | None:
    """With its part of the backward pass. Only torch's own nodes count, whose names end in a digit."""
    by_line: Counter[Any] = Counter()
    for (line, _, node), ms in anatomy.backward.items():
        by_line[line] += ms * node[-1].isdigit()  # type: ignore[assignment]
    for line, ms in by_line.most_common(1):
        fraction = ms / (sum(anatomy.backward.values()) or 1)
        if line and fraction > 0.5 and ms > _LOPSIDED * anatomy.forward[line] > 0:
            return line, fraction
    return None


def _own(module: nn.Module) -> Iterator[torch.Tensor]:
    return module.parameters(recurse=False)


def _fractions(amounts: Counter[str | None]) -> dict[str | None, float]:
    """Modules of under a hundredth go together, under no name."""
    total = sum(amounts.values())
    named: dict[str | None, float] = {
        name: amount / total for name, amount in amounts.items() if name and amount > total / 100
    }
    return {**named, None: max(0, 1 - sum(named.values()))}
