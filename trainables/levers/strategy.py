"""How the GPUs share the work. A workload is wrapped by its loop; a script is only looked at. See also gpus.py."""

from scalesweep.trainables.attach.run import Run


def observe(run: Run) -> str | None:
    return run.peers.strategy(run.weights())
