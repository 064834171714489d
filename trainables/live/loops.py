"""Reads the loops of running code from its source: what they run over, and what may break them off."""

import ast
import contextlib
import inspect
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from scalesweep.trainables.training import origins

_PASSING = ("enumerate", "tqdm", "track", "progress_bar", "log_every")  # they hand on their first argument's items
_PURE = ("range", "trange", "len", "int", "min", "max", "size", "ceil")
LIGHTNING = ("lightning", "pytorch_lightning")


class Unknown(Exception):
    pass


def frames() -> list[FrameType]:
    """From the outermost in."""
    return [frame for frame, _ in traceback.walk_stack(sys._getframe())][::-1]


def trainer(packages: tuple[str, ...], attribute: str) -> Any:
    """The outermost running object of those packages that has it, or None."""
    own = (each.f_locals.get("self") for each in frames() if origins.owner(each.f_code.co_filename) in packages)
    return next((each for each in own if attribute in getattr(each, "__dict__", ())), None)


def around(file: str, line: int) -> list[Any]:
    """The loops that hold a line, within its own function, from the outermost in."""
    node: ast.AST = origins.syntax(file)
    found: list[Any] = []
    while inner := next((each for each in ast.iter_child_nodes(node) if _holds(each, line)), None):
        found = [] if isinstance(inner, ast.FunctionDef | ast.Lambda) else found
        found += [inner] if isinstance(inner, ast.For | ast.While) else []
        node = inner
    return found


def _holds(node: Any, line: int) -> bool:
    return hasattr(node, "lineno") and bool(node.lineno <= line <= node.end_lineno)


def conditions(loop: ast.For | ast.While, frame: FrameType) -> list[str]:
    """Of each `if` in it whose body the frame is in."""
    tests = (each for each in ast.walk(loop) if isinstance(each, ast.If))
    return [ast.unparse(each.test) for each in tests if any(_holds(line, frame.f_lineno) for line in each.body)]


def exits(loop: ast.For | ast.While) -> list[ast.expr]:
    """The conditions on which it ends early. A mere switch, as for a dry run, is taken to be off."""
    found = [each for each in _exits(loop.body) if any(isinstance(x, ast.Compare | ast.Call) for x in ast.walk(each))]
    if isinstance(loop, ast.While) and not isinstance(loop.test, ast.Constant):
        found.append(ast.UnaryOp(ast.Not(), loop.test))
    return found


def is_open(loop: ast.For | ast.While) -> bool:
    """Whether something other than its items may end it, as `done` ends an episode."""
    return isinstance(loop, ast.While) or any(_exits(loop.body))


def _exits(nodes: Any, leaving: Any = ast.Break | ast.Return) -> Iterator[ast.expr]:
    for node in nodes:
        if isinstance(node, ast.If) and any(isinstance(each, leaving) for each in node.body):
            yield node.test
        if isinstance(node, ast.If) and any(isinstance(each, leaving) for each in node.orelse):
            yield ast.UnaryOp(ast.Not(), node.test)
        if not isinstance(node, ast.FunctionDef):
            is_loop = isinstance(node, ast.For | ast.While)
            yield from _exits(ast.iter_child_nodes(node), ast.Return if is_loop else leaving)


def called(expression: Any) -> str:
    function = getattr(expression, "func", None)
    return str(getattr(function, "id", None) or getattr(function, "attr", ""))


def value(expression: Any, frame: FrameType) -> Any:
    """Raises Unknown if working it out might change something."""
    for each in ast.walk(expression):
        if isinstance(each, ast.NamedExpr) or (isinstance(each, ast.Call) and called(each) not in _PURE):
            raise Unknown
    return eval(ast.unparse(expression), frame.f_globals, frame.f_locals)


def bare(expression: Any) -> Any:
    return bare(expression.args[0]) if called(expression) in _PASSING and expression.args else expression


def items(loop: ast.For, frame: FrameType) -> Any:
    if called(expression := bare(loop.iter)) == "trange":
        return range(*(value(each, frame) for each in expression.args))
    found = value(expression, frame)
    return getattr(found, "iterable", found)  # of a progress bar


def taken(length: int) -> int | None:
    """How many batches the code that is fetching one will take, from a loader of this length. None if in doubt."""
    frame = next(each for each in reversed(frames()) if not _hands_on(each))
    with contextlib.suppress(Exception):  # it reads the script's own objects, which may raise anything
        if origins.owner(frame.f_code.co_filename) in LIGHTNING:
            return int(min(length, max(frame.f_locals["self"].max_batches)))
        loop = around(frame.f_code.co_filename, frame.f_lineno)[-1]
        if frame.f_lineno <= loop.iter.end_lineno and not exits(loop) and len(items(loop, frame)) == length:
            return length
    return None


def _hands_on(frame: FrameType) -> bool:
    code = frame.f_code
    is_iterator = code.co_name == "__next__" or code.co_flags & inspect.CO_GENERATOR
    return bool(is_iterator or origins.owner(code.co_filename) == origins.OURS)
