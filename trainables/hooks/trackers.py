"""Keeps a trial out of the script's experiment trackers. Those that only write files need nothing here."""

import os
from collections.abc import MutableMapping
from typing import Any

from scalesweep.trainables.hooks.patcher import Function, after_import, around

_OFF = {"WANDB_MODE": "disabled", "NEPTUNE_MODE": "offline", "CLEARML_OFFLINE_MODE": "1", "COMET_START_ONLINE": "0"}


def _scratch_store(mailbox: str) -> str:
    return f"sqlite:///{mailbox}/mlflow.db"


def redirect(variables: MutableMapping[str, str], mailbox: str) -> None:
    """For the environment that the script starts with."""
    variables.update(_OFF, MLFLOW_TRACKING_URI=_scratch_store(mailbox), MLFLOW_REGISTRY_URI=_scratch_store(mailbox))
    for name in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"):
        variables.pop(name, None)


def silence(mailbox: str) -> None:
    """For a script that names its server or its mode in code, which overrides the environment."""

    @after_import("wandb")
    def disable(wandb: Any) -> None:
        wandb.login = lambda *_, **__: True

        @around(wandb, "init")
        def begin(original: Function, *args: Any, **kwargs: Any) -> Any:
            os.environ.update(_OFF)
            return original(*args, **kwargs | {"mode": "disabled"})

    @after_import("mlflow.tracking._tracking_service.utils")
    def reroute(addresses: Any) -> None:
        addresses._resolve_tracking_uri = addresses.get_tracking_uri = lambda *_, **__: _scratch_store(mailbox)
