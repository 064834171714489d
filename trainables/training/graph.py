"""Questions for the autograd graph behind a loss."""

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch


def nodes(losses: Any) -> Iterator[Any]:
    """Nearest first."""
    roots = [losses] if isinstance(losses, torch.Tensor) else losses
    seen = {node for root in roots if (node := getattr(root, "grad_fn", None))}
    queue = deque(seen)
    while queue:
        yield (node := queue.popleft())
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                queue.append(earlier)


def weights(losses: Any) -> list[torch.Tensor]:
    found = leaves(losses)
    return [leaf for leaf in found if isinstance(leaf, torch.nn.Parameter)] or found


def leaves(losses: Any) -> list[torch.Tensor]:
    """All that a backward pass would give a gradient."""
    return [node.variable for node in nodes(losses) if hasattr(node, "variable")]


def is_compiled(node: Any) -> bool:
    return bool(node.name() == "CompiledFunctionBackward")


def is_python(node: Any) -> bool:
    """Of a custom function, or a module's backward hook."""
    return isinstance(node, torch.autograd.function.BackwardCFunction) and not is_compiled(node)


def dtypes(losses: Any) -> set[torch.dtype]:
    """Of what the forward pass computed. Ask before the backward pass frees what was saved."""
    found = set()
    for node in nodes(losses):
        with contextlib.suppress(RuntimeError, AttributeError):
            seen = node._input_metadata if hasattr(node, "_input_metadata") else operands(node)  # not in torch 2.4
            found |= {each.dtype for each in seen}
            if is_compiled(node):  # it hides its operators, but not what they saved
                found |= {tensor.dtype for tensor in node.saved_tensors if tensor is not None}
    return found


def operands(node: Any) -> list[torch.Tensor]:
    """What a product or a convolution saved for its backward pass."""
    saved = (getattr(node, f"_saved_{name}", None) for name in ("mat1", "mat2", "self", "weight"))
    return [each for each in saved if isinstance(each, torch.Tensor)]
