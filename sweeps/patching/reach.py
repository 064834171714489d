"""Whether a script could change its dataset while workers read it. A plain edit has no guard, so any doubt is a yes."""

import ast
import builtins
from collections import Counter
from collections.abc import Collection, Iterator

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_OF_A_LOADER = ("dataset", "collate_fn", "batch_sampler")


def is_left_alone(tree: ast.Module, loader: ast.Call, own_modules: Collection[str]) -> bool:
    """True if, once it has made the loader, the script never names anything that is connected with its arguments."""
    statements = list(_around(tree.body, loader))
    (at,) = (at for at, each in enumerate(statements) if loader in ast.walk(each))
    imports = list(_imports(tree))
    if not isinstance(statements[at], ast.Assign) or any(name == "*" for name, _ in imports):
        return False
    if any(isinstance(each, ast.Attribute) and each.attr in _OF_A_LOADER for each in _walk(tree)):
        return False
    unseen = {name for name, module in imports if not module or module in own_modules}
    callers = [each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef) and loader in ast.walk(each)]
    unseen |= {each.arg for caller in callers for each in ast.walk(caller.args) if isinstance(each, ast.arg)}
    fixed = _fixed(tree) - unseen
    # What comes after the function that makes the loader may be defined before it runs.
    earlier = [*statements[:at], *(each for each in statements[at:] if isinstance(each, _DEFINITIONS))]
    groups, connected = [_names(each) - fixed for each in earlier], _names(loader) - fixed
    for _ in groups:
        connected = connected.union(*(group for group in groups if group & connected))
    later = (_names(each) for each in statements[at + 1 :] if each not in earlier)
    return connected.isdisjoint(unseen.union(*later))


def _around(body: list[ast.stmt], loader: ast.Call) -> Iterator[ast.stmt]:
    """Statements in order, with the functions and branches that hold the loader opened up."""
    for each in body:
        if isinstance(each, ast.FunctionDef | ast.If) and any(loader in ast.walk(inner) for inner in each.body):
            yield from _around(each.body, loader)
        else:
            yield each


def _is_length(node: ast.AST) -> bool:
    """To ask for one changes nothing."""
    return isinstance(node, ast.Call) and ast.unparse(node.func) == "len" and "(" not in ast.unparse(node.args[0])


def _walk(node: ast.AST) -> Iterator[ast.AST]:
    if not _is_length(node):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _walk(child)


def _names(node: ast.AST) -> set[str]:
    """All that it shares with other statements."""
    if isinstance(node, ast.Name):
        return {node.id}
    if _is_length(node):
        return set()
    found = set[str]().union(*map(_names, ast.iter_child_nodes(node)))
    if isinstance(node, ast.FunctionDef | ast.Lambda):
        inner = list(ast.walk(node))
        local = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
        local |= {each.id for each in inner if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
        local -= {name for each in inner if isinstance(each, ast.Global | ast.Nonlocal) for name in each.names}
        found = (found - local) | _names(node.args)
    return found | {node.name} if isinstance(node, _DEFINITIONS) else found


def _imports(tree: ast.Module) -> Iterator[tuple[str, str | None]]:
    """Each name, with its top package, which a relative import lacks."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                module = alias.name if isinstance(node, ast.Import) else None if node.level else node.module
                yield alias.asname or alias.name.partition(".")[0], module and module.partition(".")[0]


def _fixed(tree: ast.Module) -> set[str]:
    """Libraries, constants and the parsed options, unless something is assigned to them or to a part of them."""
    stores, bound = Counter[str](), Counter[str]()
    for node in ast.walk(tree):
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            root = node
            while isinstance(root, ast.Attribute | ast.Subscript):
                root = root.value
            stores[ast.unparse(root)] += not ast.unparse(node).startswith("torch.backends.")
        if isinstance(node, ast.Assign) and (
            isinstance(node.value, ast.Constant) or ast.unparse(node.value).endswith(".parse_args()")
        ):
            bound[ast.unparse(node.targets[0])] = 1
    names = {*bound, *vars(builtins), *(name for name, _ in _imports(tree))}
    return {name for name in names if stores[name] == bound[name]}
