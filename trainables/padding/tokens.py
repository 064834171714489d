"""Pads a transformer's sequences to a few lengths, which graphs can then hold, and cuts its outputs back.

The attention mask hides what is added. Only the body of the model sees it: heads and losses get the true length.
"""

import math
import sys
from typing import Any, NamedTuple, cast

import torch
from torch.nn.functional import pad

from scalesweep.trainables.padding.sizes import AXIS, padded
from scalesweep.trainables.training import batches, intermediates
from scalesweep.trainables.training.model import Call, Model
from scalesweep.trainables.training.reach import is_scalar
from scalesweep.trainables.training.snapshot import Snapshot
from scalesweep.trainables.training.tally import StepAside

# Those of Hugging Face in which tokens meet through attention alone. Convolutions and experts would see the padding.
KINDS = (
    *("albert", "bert", "camembert", "distilbert", "electra", "modernbert", "roberta", "xlm-roberta"),
    *("gemma", "gemma3_text", "gpt2", "gpt_neox", "llama", "mistral", "olmo2", "opt"),
    *("phi", "phi3", "qwen2", "qwen3", "smollm3"),
)
_LAYERS = ("torch.nn.", "transformers.", "peft.", "bitsandbytes.")
_HOOKS = ("output_capturing_hook", "make_inputs_require_grads")
_BY_TOKEN = ("input_ids", "inputs_embeds", "attention_mask", "token_type_ids", "position_ids")


def is_body(module: Any) -> bool:
    if not type(module).__module__.startswith("transformers.models.") or not hasattr(module, "base_model"):
        return False
    return module.base_model is module and module.config.model_type in KINDS


class _Inside(NamedTuple):
    state: Snapshot | None
    is_causal: bool
    is_by_token: bool  # no code runs in it that might look along the sequence, as NEFTune's hook or an observer does


def _inside(body: Model) -> _Inside:
    if (known := body.notes.get(AXIS)) and known.state is body.state:
        return cast(_Inside, known)
    modules = list(body.inner.modules())
    hooks = [hook for each in modules for hook in (*each._forward_hooks.values(), *each._forward_pre_hooks.values())]
    is_by_token = (
        body.state is not None
        and not body.state.reach.users_names
        and all(type(each).__module__.startswith(_LAYERS) and "Batch" not in type(each).__name__ for each in modules)
        and all(getattr(hook, "__name__", None) in _HOOKS for hook in hooks)
    )
    found = _Inside(body.state, any(getattr(each, "is_causal", False) for each in modules), is_by_token)
    body.notes[AXIS] = found
    return found


def _is_on(name: str, config: Any, given: dict[str, Any]) -> bool:
    return bool(getattr(config, name, False) if given.get(name) is None else given[name])


def _counts_tokens(node: Any) -> bool:
    """As a cache's layer with a sliding window does."""
    return hasattr(node, "cumulative_length")


def _length(inside: _Inside, module: Any, given: dict[str, Any]) -> int:
    """Raises StepAside if padding might show."""
    config, mask = module.config, given.get("attention_mask")
    if not torch.is_tensor(mask) or mask.dim() != 2 or config._attn_implementation != "sdpa":
        raise StepAside("the model has no attention mask with a row for each sample, or does not use SDPA")
    for name, value in given.items():
        is_by_token = name in _BY_TOKEN and torch.is_tensor(value) and value.shape[1:2] == mask.shape[1:]
        if not (is_by_token or is_scalar(value) or name == "num_items_in_batch"):
            raise StepAside(f"the model is given `{name}`")
    if _is_on("output_attentions", config, given):
        raise StepAside("the model returns its attention")
    is_known = hasattr(sys.modules["transformers.cache_utils"], "DynamicLayer")
    if _is_on("use_cache", config, given) and inside.is_causal and not is_known:
        raise StepAside("the model returns an old kind of cache; `use_cache=False` turns that off")
    if not inside.is_by_token:
        raise StepAside("a hook or a foreign layer runs inside the model, and would see the padding")
    return int(mask.shape[1])


def around(body: Model, inner: Call, module: Any, args: Any, kwargs: Any) -> Any:
    given = ({"input_ids": args[0]} if args else {}) | kwargs
    try:
        if len(args) > 1:
            raise StepAside("the model is given its mask by position")
        length = _length(_inside(body), module, given)
    except StepAside as error:
        body.tally.aside(AXIS, str(error))
        return inner(module, args, kwargs)
    body.tally.acting.add(AXIS)
    window = _is_on("use_cache", module.config, given) and getattr(module.config, "sliding_window", None)
    longest = min(module.config.max_position_embeddings, (window or math.inf) - 1)  # or the cache would lose tokens
    if (target := padded(length)) == length or target > longest:
        return inner(module, args, kwargs)
    for name in given.keys() & _BY_TOKEN:
        if (value := given[name]) is not None:
            filler = (module.config.pad_token_id or 0) if name == "input_ids" else 0
            given[name] = pad(value, (0, 0) * (value.dim() - 2) + (0, target - length), value=filler)

    def cut(leaf: Any) -> Any:
        """Hidden states, and a cache's keys and values."""
        return intermediates.shortened(leaf, length) if torch.is_tensor(leaf) and leaf.dim() in (3, 4) else leaf

    output = batches.map_leaves(cut, inner(module, (), given))
    for layer in filter(_counts_tokens, batches.leaves(output, _counts_tokens) if window else ()):
        layer.cumulative_length = length
    return output
