"""Ends every exchange between the GPUs, so that each steps at its own pace."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from scalesweep.trainables.hooks.patcher import Patches
from scalesweep.trainables.live.run import Run
from scalesweep.trainables.probes.replay import Replay
from scalesweep.trainables.training import batches


def isolate(run: Run, replay: Replay | None, patches: Patches) -> bool:
    """Returns whether it could."""
    modules = [module for model in run.trained() for module in model.module.modules()]
    strategy = run.peers.strategy(run.weights())
    run.is_spent = strategy != "ddp" or any(isinstance(module, nn.SyncBatchNorm) for module in modules)
    if strategy == "dp":
        return _use_one_card(run, modules, replay)
    sharded: list[Any] = [module for module in modules if hasattr(module, "set_reshard_after_forward")]
    if strategy == "fsdp" and not sharded:
        return False
    for module in sharded:
        module.set_requires_gradient_sync(False, recurse=False)
        module.set_reshard_after_forward(False, recurse=False)
        module.set_reshard_after_backward(False, recurse=False)
        module.set_requires_gradient_sync = lambda *_, **__: None
    if norms := [module for module in modules if isinstance(module, nn.SyncBatchNorm)]:
        alone, _ = dist.new_subgroups(group_size=1)
        for norm in norms:
            norm.process_group = alone
    for wrapper in run.training.wrappers.own:
        patches.callback(setattr, wrapper, "require_backward_grad_sync", True)
    patches.set(run.peers, "isolated", True)
    return True


def _use_one_card(run: Run, modules: list[nn.Module], replay: Replay | None) -> bool:
    rows, cards = run.ledger.usual()[1], run.ledger.cards

    def share(leaf: Any) -> Any:
        return leaf[: rows // cards] if isinstance(leaf, torch.Tensor) and leaf.shape[:1] == (rows,) else leaf

    if replay is None:
        return False
    replay.change(lambda batch: batches.map_leaves(share, batch))
    for module in modules:
        if isinstance(module, nn.DataParallel):
            module.device_ids = module.device_ids[:1]
    return True
