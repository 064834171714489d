"""Experiments on the running training. Each takes one cost away, and the difference is that cost.

The training cannot be asked to step. So an experiment is a generator, and each `yield` waits for one step to pass.
"""

from collections.abc import Iterator
from typing import Any

from scalesweep.trainables.hooks.patcher import Patches
from scalesweep.trainables.live.length import Length
from scalesweep.trainables.live.run import Run
from scalesweep.trainables.probes import buckets, costs, experiments, isolation, kernels, lines, occasional
from scalesweep.trainables.probes.collector import Collector
from scalesweep.trainables.probes.replay import Replay, Stopwatch, past_the_end
from scalesweep.trainables.vocabulary.job import LOOK, Report


def diagnose(run: Run, report: Report, collector: Collector | None, length: Length) -> Iterator[None]:
    """Sends each finding at once, since a script may end, or refuse a replayed batch, at any step."""
    with Patches() as patches:
        for finding in _findings(run, report, collector, length, patches):
            if finding is None:
                yield
            else:
                report.figures |= finding
                run.send(report)


def _findings(
    run: Run, report: Report, collector: Collector | None, length: Length, patches: Patches
) -> Iterator[dict[str, Any] | None]:
    device, figures, look = run.clock.device, report.figures, run.job.kind == LOOK
    stopwatch, replay = Stopwatch(run, figures["step_ms"] / 1000), None
    unseen = occasional.Occasional(run, report, length)
    for optimizer in run.steps.stepped:  # the same few batches, or no exchange, must not lead the weights astray
        for group in optimizer.param_groups:
            if group.get("lr") is not None:
                patches.callback(group.update, lr=group["lr"])
                group["lr"] = group["lr"] * 0

    cures: experiments.Cures = {}
    if collector:
        cures = yield from lines.profile(run, report, collector)
        report.flags += run.flags
        yield {}
    if not run.ledger.by_inputs:
        yield from past_the_end(run, stopwatch.step_s)
        patches.set(run.taps, "replay", replay := Replay())
        yield None  # in which it takes its batches
        yield {"replay_host_ms": (yield from stopwatch.time_ms(replay.count()))}
    if not look and device.type == "cuda":
        yield {"kernel_ms": (yield from kernels.on_card(run, stopwatch.step_s, replay.count() if replay else 8))}
    elif not look and not replay:
        yield {"kernel_ms": (yield from kernels.on_cpu(run, stopwatch, patches))}
    if replay:
        moved = device.type == "cuda" and replay.move(device)
        placed = (yield from stopwatch.time_ms(replay.count())) if moved else figures["replay_host_ms"]
        yield {"replay_device_ms": placed}
    if look:
        return
    yield from _without_exchange(run, stopwatch, replay, figures, patches)
    report.diagnosed = True
    if replay and replay.loader is not None and not replay.is_held:
        yield costs.loading(run, replay.loader)
    if any(cures.values()) and run.job.settings["gpus"] == 1:
        yield {}
        report.profile["gains"] |= yield from experiments.measure(run, figures, cures)
    if (collector or run.job.settings["background_saves"]) and occasional.may_come(run):
        yield {}
        yield from unseen.shares(has_loader=replay is not None)
        if collector:
            lines.place_pauses(run, report.profile)
        yield {}
    if run.job.continues:
        return
    if device.type == "cuda":
        yield {"matmul_tflop_per_s": costs.matmul_rate(run, figures["precision"])}
    yield {}
    yield (yield from costs.work(run))


def _without_exchange(
    run: Run, stopwatch: Stopwatch, replay: Replay | None, figures: dict[str, float], patches: Patches
) -> Iterator[dict[str, Any] | None]:
    if run.job.settings["gpus"] == 1:
        yield {"replay_alone_ms": figures.get("replay_device_ms")}
        if run.job.profile:
            yield {"synced_norms": buckets.synced_norms(run), "buckets": (yield from buckets.measure(run))}
        return
    count = replay.count() if replay else 1
    if not replay:
        yield {"replay_device_ms": (yield from stopwatch.time_ms(count))}
    if isolation.isolate(run, replay, patches):
        alone = yield from stopwatch.time_ms(count)
        again = (yield from stopwatch.time_ms(count)) if run.ledger.cards == 1 else alone
        yield {"replay_alone_ms": alone, "replay_again_ms": again}
