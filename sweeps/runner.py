"""One run of a sweep, from a checked sweep file to published results."""

import contextlib
import functools
import itertools
import math
import os
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from scalesweep.analysis.record.folder import Folder
from scalesweep.analysis.record.recipes import save_recipe
from scalesweep.sweeps.cli.progress import Progress
from scalesweep.sweeps.config import grid
from scalesweep.sweeps.config.spec import Sweep
from scalesweep.sweeps.planners.largest import Largest
from scalesweep.sweeps.planners.schedule import OUT_OF_TIME, FullGrid, Row, Schedule, Task
from scalesweep.sweeps.planners.search import Search
from scalesweep.sweeps.planners.trials import Trials
from scalesweep.sweeps.planners.tune import Tune
from scalesweep.sweeps.ray import cluster, shipping
from scalesweep.sweeps.ray.dispatch import Dispatcher
from scalesweep.sweeps.ray.placement import Nodes, Placement
from scalesweep.sweeps.tracking import lock
from scalesweep.sweeps.tracking import tracker as tracking
from scalesweep.sweeps.tracking.ignoring import ignore
from scalesweep.sweeps.tracking.publish import Result, publish
from scalesweep.sweeps.tracking.record import Record, writing
from scalesweep.trainables.process import cores, mounts
from scalesweep.trainables.process.trial import Outcome
from scalesweep.trainables.vocabulary.errors import InputError, SweepError
from scalesweep.trainables.vocabulary.recipe import PATCH, RECIPE


def execute(
    sweep: Sweep, out: str | os.PathLike[str] | None, device: str, address: str | None, mlflow: str | None
) -> Result:
    cluster.check_device(device)
    uri = tracking.resolve(mlflow)
    name = re.sub(r"[/\\\0]|^\.", "_", sweep.name)
    folder = Folder(out or f"{os.environ.get('SCALESWEEP_RESULTS', 'results').rstrip('/')}/{name}")
    if folder.is_local:
        ignore(Path(folder.path))
    with lock.hold(folder):
        record = Record(sweep, folder)
        taken = None if address else cores.taken()  # before our own processes start
        with contextlib.closing(tracking.Tracker(uri)) as tracker:
            try:
                with Progress(grid.shown(sweep.points)) as progress:
                    if taken:
                        progress.note(f"Other processes are using {taken:.1f} cores here, so rates may read too low.")
                    with cluster.connect(address, device) as ray:
                        _measure(sweep, record, tracker, progress, ray, device)
            except (KeyboardInterrupt, InputError, SweepError):
                if record.begun and record.store.rows:
                    with contextlib.suppress(SweepError):
                        publish(record.store, tracker, record.asked, complete=False)
                raise
            return publish(record.store, tracker, record.asked)


def _nodes(sweep: Sweep, progress: Progress, ray: cluster.Cluster, device: str) -> Nodes:
    """Waits for machines that are still being set up, if the sweep needs more than it has."""
    ray.avoid(sweep.avoid_hosts)
    for look in itertools.count():
        shapes = ray.shapes()
        has_gpus = any(shape.gpus for shape in shapes)
        nodes = Nodes(shapes, "cuda" if has_gpus and device != "cpu" else "cpu", sweep.pack, sweep.max_nodes)
        if not (left := ray.joining_seconds()) or (
            (has_gpus or device == "cpu") and not any(nodes.why_not(point.settings) for point in sweep.points)
        ):
            break
        if not look:
            progress.note(f"Waiting up to {math.ceil(left / 60)} minutes for {', '.join(ray.absent())} to join.")
        time.sleep(2)
    for machine in ray.absent():
        progress.note(f"{machine} is in the cluster file but has not joined. See `ray monitor cluster.yaml`.")
    if device == "cuda" and not has_gpus:
        raise InputError("--device cuda: no node has a GPU. Check `nvidia-smi`, or pass --device cpu.")
    if device == "auto" and not has_gpus and ray.may_gain_gpus():
        raise SweepError("No node that has joined has a GPU, but others may. Start one first, or pass --device cpu.")
    return nodes


def _require_protection(sweep: Sweep, progress: Progress, ray: cluster.Cluster) -> None:
    hosts = list(ray.ask(functools.partial(mounts.protection, sweep.target.folder)).values())
    for host, lack, read_only in hosts:
        if lack and not sweep.in_place:
            raise InputError(mounts.refusal(host, lack))
        if lack:
            progress.note(f"{host} allows no overlay ({lack}), so trials change your files, which are then put back.")
        if read_only:
            progress.note(f"On {host}, no overlay can cover {', '.join(read_only)}, so trials cannot write there.")
    progress.note("What the script writes is thrown away, and its trackers are off. --side-effects keeps both.")


def _measure(
    sweep: Sweep, record: Record, tracker: tracking.Tracker, progress: Progress, ray: cluster.Cluster, device: str
) -> None:
    nodes = _nodes(sweep, progress, ray, device)
    if sweep.target.command and not sweep.side_effects:
        _require_protection(sweep, progress, ray)
    unnamed = any(point.settings["accelerator"] is None for point in sweep.points)
    record.require({"device": nodes.device} | ({"accelerator": nodes.usual} if unnamed and nodes.usual else {}))
    record.begin()
    tracker.follow(record.store.folder.uri)
    if unnamed and nodes.usual and len(nodes.accelerators) > 1:
        progress.note(f"The cluster has {', '.join(nodes.accelerators)}. Using {nodes.usual}; see grid.accelerator.")

    for card in sorted(nodes.unused):
        progress.note(f"Nodes with {card} are left out: Ray takes them for another card, of which there are more.")
    if record.inputs.is_unknown:
        progress.note("The stored trials do not say which files they read. If you changed any, give another --out.")

    runnable, settled = [], record.reusable()
    for point in sweep.points:
        reason = point.conflict(nodes.device) or nodes.why_not(point.settings)
        if not reason:
            runnable.append(point)
        elif Task(point, 0).name not in settled:
            record.add(Task(point, 0), Outcome("skipped", reason), None)

    def seconds_left() -> float:
        return progress.began + (sweep.budget_seconds or math.inf) - time.monotonic()

    def plan(points: Sequence[grid.Point], done: Mapping[str, Row]) -> Schedule:
        """Is called once every batch size is known."""
        runnable[:] = points
        record.asked |= {point.id for point in points}
        if points and points[0].family == sweep.points[0].family:
            record.name_first(points[0])
        if sweep.search == "best":
            return Search(sweep, points, done, seconds_left)
        return FullGrid(points, sweep.repeats, sweep.diagnose, done)

    schedule: Schedule
    if sweep.tunes and runnable:
        schedule = Tune(Trials(sweep, settled, record.store.rows, seconds_left), nodes.device, record.store.folder)
        work = f"tuning for up to {sweep.budget_seconds:g} s"
    else:
        schedule = Largest(list(runnable), settled, plan)
        exact = sweep.search == "grid" and all(point.settings["batch_per_gpu"] != grid.MAX for point in runnable)
        work = f"{'' if exact else 'about '}{schedule.left()} trials to run"
    place = f"{nodes.usual or 'NVIDIA'} GPUs" if nodes.device == "cuda" else "cpu ranks, not GPUs"
    counts = {"already done": len(settled), "points skipped": len(sweep.points) - len(runnable)}
    progress.note("; ".join([f"{sweep.name}: {work} on {place}", *(f"{n} {what}" for what, n in counts.items() if n)]))

    def save(task: Task, outcome: Outcome, placement: Placement | None) -> Row:
        row = record.add(task, outcome, placement)
        tracker.yield_cores()
        tracker.log(task.name)
        return row

    dispatcher = Dispatcher(sweep, schedule, ray, nodes, progress, save, seconds_left, record.store.manifest.sweep_id)
    if dispatcher.has_work():
        from scalesweep.sweeps.ray.adapter import drive  # Ray reads its settings on import, so not before `connect`

        tracker.wait_until_quiet()
        if tracker.error:
            progress.note(f"MLflow at {tracker.uri} cannot be used: {tracker.error}. The results still go to Parquet.")
        drive(dispatcher, shipping.gather(sweep.target, travels=not ray.embedded))
    if isinstance(schedule, Tune):
        with writing(record.store.folder):
            if schedule.recipe:
                save_recipe(record.store.folder, schedule.recipe)
            else:
                record.store.folder.delete(RECIPE)
            if schedule.patch:
                record.store.folder.write(PATCH, schedule.patch)
            else:
                record.store.folder.delete(PATCH)
    elif seconds_left() < 0:
        progress.note("budget_seconds ran out, so this is the best so far. The same command goes on from here.")
        tried = {row["point"] for row in record.store.rows.values()}
        for point in runnable:
            if point.id not in tried and point.settings["batch_per_gpu"] != grid.MAX:
                record.add(Task(point, 0), Outcome("pruned", OUT_OF_TIME), None)
