"""Notes which of the user's lines made a loader, turned a switch on, or began a pause."""

import functools
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel

from scalesweep.trainables.hooks.patcher import Function, after_import, around
from scalesweep.trainables.live.run import Run
from scalesweep.trainables.training.origins import Site, here

_LOADER_SITE = "_scalesweep_site"


def of_loader(run: Run) -> Site | None:
    """Where the training's loader was made."""
    return getattr(run.iterations.loader(), _LOADER_SITE, None)


def watch(run: Run) -> None:
    """It notes each line in `run.origins`, by the kind of finding that it may become."""
    found = run.origins

    def note(name: str, holder: Any, function: str, ignored: bool = False) -> None:
        @around(holder, function)
        def call(original: Function, *args: Any, **kwargs: Any) -> Any:
            given = next(iter((*args, *kwargs.values())), None)
            if not is_dynamo_compiling() and given is not ignored and not found.get(name):
                found[name] = here()
            return original(*args, **kwargs)

    cudnn = vars(type(torch.backends.cudnn))
    note("anomaly", torch, "set_anomaly_enabled")
    note("deterministic", torch, "use_deterministic_algorithms")
    note("deterministic", cudnn["deterministic"], "setter")
    note("shapes", cudnn["benchmark"], "setter")
    note("backend", cudnn["enabled"], "setter", ignored=True)
    note("backend", vars(type(torch.backends.mkldnn))["enabled"], "setter", ignored=True)
    note("autocast", torch.autocast, "__enter__")
    note("compiled", torch, "compile")
    note("threads", torch, "set_num_threads")
    note("unused", DistributedDataParallel, "__init__")
    note("data_parallel", torch.nn.DataParallel, "__init__")
    run.counting.on_first_backward.append(lambda: found.update(nosync=here()))
    note("checkpoint", torch, "save")
    after_import("safetensors.torch")(lambda module: note("checkpoint", module, "save_file"))
    note("validation", torch.nn.Module, "eval")
    for pause in ("checkpoint", "validation"):  # what came before the training is none
        run.after_step[1].append(functools.partial(found.pop, pause, None))
    run.training.loaders.on_create.append(lambda arguments: vars(arguments["self"]).update({_LOADER_SITE: here()}))
