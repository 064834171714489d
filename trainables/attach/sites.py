"""Where the user's code has its loader, optimizers and models, so that a lever can say what to paste there."""

from __future__ import annotations

import ast
import re
import sys
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch

from scalesweep.trainables.attach import origins
from scalesweep.trainables.attach.models import Model
from scalesweep.trainables.attach.origins import Site
from scalesweep.trainables.attach.patching import Function, around
from scalesweep.trainables.job import Edit

if TYPE_CHECKING:
    from scalesweep.trainables.attach.run import Run

_SITE = "_scalesweep_site"
_PLAIN_COPIES = """\
def keep_copies_plain(kind):  # or torch.save(model) would fail, and a deepcopy would run the original's weights
    state = kind.__getstate__
    kind.__getstate__ = lambda self: {key: value for key, value in state(self).items() if key != "forward"}"""


def _statements(site: Site) -> list[ast.stmt]:
    """Those that hold the line, from the innermost out to its function."""
    holding = [each for each in ast.walk(origins.syntax(site.file)) if isinstance(each, ast.stmt)]
    holding = [each for each in reversed(holding) if each.lineno <= site.line <= (each.end_lineno or 0)]
    return holding[: next((at for at, each in enumerate(holding) if isinstance(each, ast.FunctionDef)), None)]


def _names(frame: FrameType, module: torch.nn.Module) -> list[str]:
    """Expressions that give the module in this frame."""
    variables = dict(frame.f_locals)
    for name, value in list(variables.items()):
        if not isinstance(value, type | type(sys)):
            variables |= {f"{name}.{key}": held for key, held in getattr(value, "__dict__", {}).items()}
    return [
        re.sub(r"\.(\d+)", r"[\1]", f"{name}.{path}".rstrip("."))
        for name, value in variables.items()
        if isinstance(value, torch.nn.Module)
        for path, each in value.named_modules()
        if each is module
    ]


def _assigns(loop: ast.stmt, variable: str) -> bool:
    stored = (each for each in ast.walk(loop) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store))
    return any(each.id == variable for each in stored)


def _receiver(site: Site, target: ast.expr, value: ast.expr | None) -> ast.expr | None:
    """The variable to which an assignment gives the very result of the site's call."""
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        return next(filter(None, (_receiver(site, *pair) for pair in zip(target.elts, value.elts, strict=False))), None)
    if isinstance(value, ast.IfExp):
        return _receiver(site, target, value.body) or _receiver(site, target, value.orelse)
    is_call = isinstance(value, ast.Call) and (value.end_lineno, value.end_col_offset) == site.call_end
    return target if is_call and isinstance(target, ast.Name | ast.Attribute) else None


class Sites:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._models: dict[Model, tuple[Site, str]] = {}
        self._backward: Site | None = None
        self._loader: Site | None = None
        run.models.on_new.append(self._find)
        run.steps.on_first_backward.append(self._note_training)

        @around(torch.optim.Optimizer, "__init__")
        def construct(original: Function, optimizer: Any, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            vars(optimizer)[_SITE] = origins.here()

    def _note_training(self) -> None:
        self._backward, self._loader = origins.here(), origins.of_loader(self._run)

    def _find(self, model: Model) -> None:
        """The outermost place at which the model has a name, and there the start of the training loop."""
        for frame in reversed(origins.stack()[0]):
            holding = _statements(Site(frame.f_code.co_filename, frame.f_lineno))
            if holding and (name := min(_names(frame, model.module), key=len, default="")):
                loops = [each for each in holding if isinstance(each, ast.For | ast.While)]
                start = [holding[0], *(loop for loop in loops if not _assigns(loop, re.split(r"\W", name)[0]))][-1]
                self._models[model] = Site(frame.f_code.co_filename, start.lineno), name
                return

    def _edit(self, site: Site | None, how: str, code: str) -> list[Edit]:
        if site is None:
            return []
        return [Edit(origins.shown(site.file, self._run.job.folder), site.line, how, code, site.library)]

    def models(self) -> list[tuple[Model, str]]:
        """Those that are trained, with their names."""
        return [(each, self._models[each][1]) for each in self._run.models.trained() if each in self._models]

    def before_training(self, code: str, model: Model | None = None) -> list[Edit]:
        found = self._models.get(model) if model else next(iter(self._models.values()), None)
        return self._edit(found[0] if found else self._backward, "before", code)

    def replacing_forward(self, model: Model, name: str, *codes: str) -> list[Edit]:
        """`codes` set the `forward` of the module that `name` gives."""
        codes = _PLAIN_COPIES, f"keep_copies_plain(type({name}))", *codes
        return [edit for code in codes for edit in self.before_training(code, model)]

    def at_backward(self, code: str) -> list[Edit]:
        return self._edit(self._backward, "rewrite", code)

    def at_loader(self, code: str) -> list[Edit]:
        return self._edit(self._loader, "rewrite", code)

    def in_loader(self, arguments: str) -> list[Edit]:
        return self._edit(self._loader, "arguments", arguments)

    def in_optimizer(self, optimizer: Any, arguments: str) -> list[Edit]:
        return self._edit(vars(optimizer).get(_SITE), "arguments", arguments)

    def after_loader(self, code: str) -> list[Edit]:
        """`code` calls it LOADER."""
        if not (site := self._loader):
            return []
        for statement in () if site.library else _statements(site):
            if isinstance(statement, ast.Assign | ast.AnnAssign):
                target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
                if variable := _receiver(site, target, statement.value):
                    end = Site(site.file, statement.end_lineno or site.line)
                    return self._edit(end, "after", code.replace("LOADER", ast.unparse(variable)))
        return self.at_loader("# with the loader that is made here:\n" + code.replace("LOADER", "loader"))
