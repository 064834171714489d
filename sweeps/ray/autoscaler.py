"""What the cluster file says of nodes that are not up. Ray has no interface for it, so only the head can tell."""

import contextlib
import socket
from collections import Counter
from pathlib import Path
from typing import Any

import psutil
import yaml

from scalesweep.sweeps.ray.placement import Shape


def cluster_file(session: str) -> tuple[dict[str, Any], float]:
    """The file that this Ray session's autoscaler was started with, and when; or nothing."""
    for process in psutil.process_iter(["cmdline", "create_time"]):
        options = dict(word.partition("=")[::2] for word in process.info["cmdline"] or ())
        if "--autoscaling-config" in options and session in options.get("--logs-dir", ""):
            with contextlib.suppress(OSError):
                text = Path(options["--autoscaling-config"]).expanduser().read_text()
                return dict(yaml.safe_load(text)), process.info["create_time"]
    return {}, 0


def most_nodes(config: dict[str, Any]) -> Counter[Shape]:
    """How many nodes of each shape the autoscaler may have at once."""
    found: Counter[Shape] = Counter()
    limit = config.get("max_workers", 0)
    for name, kind in config.get("available_node_types", {}).items():
        workers = min(kind.get("max_workers", limit), limit)
        found[Shape.of(kind.get("resources") or {})] += workers + (name == config.get("head_node_type"))
    return found


def absent(config: dict[str, Any], joined: set[str]) -> list[str]:
    """The listed machines that are not among these names and addresses."""
    return [name for name in config.get("provider", {}).get("worker_ips", []) if not {name, _resolve(name)} & joined]


def _resolve(name: str) -> str:
    try:
        return socket.gethostbyname(name)
    except OSError:
        return name
