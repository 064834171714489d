"""Which of the user's lines a step's time goes to. It samples some steps, dissects one, and tries suspect levers."""

import contextlib
import linecache
import os
import platform
import sys
import time
from collections import defaultdict, deque
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from scalesweep.trainables.hooks.patcher import Function, Patches
from scalesweep.trainables.live.run import Run
from scalesweep.trainables.probes import balance, choices, experiments, padding, stacks, threads
from scalesweep.trainables.probes.anatomy import Anatomy
from scalesweep.trainables.probes.collector import Collector
from scalesweep.trainables.probes.gradients import Gradients
from scalesweep.trainables.probes.leaks import Leaks
from scalesweep.trainables.probes.sampler import Sampler, Samples, admit
from scalesweep.trainables.probes.validating import Validating
from scalesweep.trainables.training import batches, origins
from scalesweep.trainables.training.origins import Site
from scalesweep.trainables.vocabulary.job import Report
from scalesweep.trainables.vocabulary.parts import Part

_PAUSES = ("validation", "checkpoint")
_SAMPLE_SECONDS, _SLOW_STEP_SECONDS = 0.8, 0.6
_LONGEST_SECONDS = 5  # of sampling, if it must wait for a validation
_MOST_WORKERS, _MOST_SPANS, _CONTEXT = 3, 5000, 2


def prepare() -> None:
    """Called as each of the training's processes starts."""
    admit(os.getppid())
    os.register_at_fork(after_in_child=lambda: admit(os.getppid()))


def profile(run: Run, report: Report, collector: Collector) -> Generator[None, None, experiments.Cures]:
    """Gives the report what `analysis/diagnosis` reads. Returns the cures that are left to try, on a replay."""
    figures = report.figures
    began, pauses_ms = time.monotonic(), sum(figures.get(f"{kind}_ms") or 0 for kind in _PAUSES)
    step_s, pauses_s, validation_s = run.peers.agree(
        [figures["step_ms"] / 1000, pauses_ms / 1000, (figures.get("validation_ms") or 0) / 1000]
    )
    sample, anatomy, gradients, leaks = _Sample(run), Anatomy(run), Gradients(run), Leaks()
    yield from sample.take(step_s, pauses_s, must_validate=validation_s > 0.1 * step_s)
    leaks.judge(sample.steps, sample.files(), figures["epoch_steps"])
    figures |= sample.figures() | {"collection_share": collector.share(report.window[0])}
    if step_s < _SLOW_STEP_SECONDS or run.clock.device.type == "cuda":
        yield from anatomy.take()
    yield from gradients.look()
    loader, current = choices.of_loader(run), run.iterations.current
    sites = {"rows": loader, "loader": loader, "iterator": current and current.site} | run.origins
    script = getattr(sys.modules["__main__"], "__file__", None)
    sites["script"] = Site(str(Path(script).absolute()), 0) if script and origins.owner(script) is None else None
    sites["padding"] = (figures["padding_share"] and padding.site(run.iterations.loader())) or loader
    sites["uneven"] = balance.site(run.iterations.loader(), loader) if figures.get("uneven_share") else None
    rows = [*sample.rows(anatomy, loader), *_kernel_rows(anatomy)]
    place = "card" if run.clock.device.type == "cuda" else "main"
    gradients.judge(
        anatomy, {part: sum(r["ms"] for r in rows if (r["part"], r["place"]) == (part, place)) for part in Part}
    )
    yield from gradients.confirm()
    rows = [each for row in rows for each in (_by_module(row, gradients) if row["place"] == place else [row])]
    sites |= gradients.sites | leaks.sites
    named = {name: {"file": site.file, "line": site.line} for name, site in sites.items() if site}
    details = {"shapes": f"The sampled steps had {figures['input_shapes']} shapes."} | gradients.details | leaks.details
    profile = {
        "source": _source([*rows, *named.values()], run.job.folder),
        "rows": rows,
        "sites": named,
        "details": details,
        "fractions": gradients.fractions,
        "spans": sorted(anatomy.spans, key=lambda span: -span[3])[:_MOST_SPANS],
        "paused": [pause.kind for pause in run.iterations.pauses],
        "pauses_s": {kind: figures.get(f"{kind}_s") for kind in _PAUSES},
        "has_evaluated": sample.has_evaluated,
        "host": platform.node(),
    }
    profile["gains"] = yield from experiments.measure(run, figures, experiments.on_the_loader(run, report))
    report.profile, figures["profile_s"] = profile, time.monotonic() - began
    return gradients.cures() | experiments.on_a_replay(run, report)


def place_pauses(run: Run, profile: dict[str, Any]) -> None:
    """Adds the lines of those that came only after the profile was taken."""
    for kind in _PAUSES:
        if kind not in profile["sites"] and (site := run.origins.get(kind)):
            profile["sites"][kind] = place = {"file": site.file, "line": site.line}
            for file, texts in _source([place], run.job.folder).items():
                profile["source"].setdefault(file, {}).update(texts)


def _by_module(row: dict[str, Any], gradients: Gradients) -> list[dict[str, Any]]:
    if row.get("module") or row["part"] not in gradients.by_module:
        return [row]
    return [
        row | {"module": name, "ms": row["ms"] * share}
        for name, share in gradients.by_module[row["part"]].items()
        if share
    ]


def _source(places: list[dict[str, Any]], folder: str) -> dict[str, dict[int, str]]:
    """The lines around each place, whose file it renames as the results have it."""
    found: defaultdict[str, dict[int, str]] = defaultdict(dict)
    for place in places:
        if file := place["file"]:
            place["file"] = origins.shown(file, folder)
            for line in range(max(1, place["line"] - _CONTEXT), place["line"] + _CONTEXT + 1):
                if text := linecache.getline(file, line):
                    found[place["file"]][line] = text.rstrip()[:300]
    return dict(found)


def _kernel_rows(anatomy: Anatomy) -> Iterator[dict[str, Any]]:
    for (line, part, module, operator), ms in anatomy.kernels.items():
        file, number = line or (None, None)
        yield {
            "file": file,
            "line": number,
            "part": part,
            "place": "card",
            "module": module,
            "call": operator,
            "ms": ms,
        }


def _wait_for_card(run: Run) -> None:
    if run.clock.device.type == "cuda":
        torch.cuda.current_stream(run.clock.device).synchronize()


def _without_gradients(call: Function, args: Any, kwargs: Any) -> Any:
    """Its name in a stack says that the trained model is only being evaluated."""
    return call(*args, **kwargs)


def _stacks(samplers: Iterable[Sampler]) -> Samples:
    counts: Samples = defaultdict(float)
    for sampler in samplers:
        for stack, count in sampler.stacks().items():
            counts[stack] += count
    return {stack: count for stack, count in counts.items() if not stacks.is_between_steps(stack)}


def _work(found: stacks.Place) -> Part:
    """What a sample of the validation was doing: running the model, loading, or anything else."""
    if found.part in (Part.LOADING, Part.BATCHING):
        return Part.LOADING
    return Part.FORWARD if found.part == Part.VALIDATION else Part.OTHER


class _Sample:
    """The card is drained after each pass, so that no line of the user's is ever found waiting for it."""

    _balance: balance.Balance  # once it has been taken

    def __init__(self, run: Run) -> None:
        self.steps, self.has_evaluated = 0, False
        self._run, self._step_ms = run, 0.0
        self._main: Samples = {}
        self._workers: Samples = {}
        self._shapes: set[Any] = set()
        self._inputs: deque[Any] = deque(maxlen=4)
        self._validating = Validating(run.iterations)

    def take(self, step_s: float, pauses_s: float, must_validate: bool) -> Generator[None, None, None]:
        """The times are what a step took in the timed window. Where steps turn out quicker, it takes more of them."""
        run, program = self._run, self._run.setup.sampler
        admit(os.getpid())
        main = [Sampler(program, os.getpid(), run.setup.mailbox)] if program else []
        others = [Sampler(program, os.getpid(), run.setup.mailbox, main=False)] if program and threads.exist() else []
        workers: dict[int, Sampler] = {}
        self._follow_worker(workers)
        for sampler in (*main, *others):
            sampler.wait_until_sampling()
        with self._wrapped(), self._validating.watching(), Patches() as patches:
            self._balance = balance.Balance(run, patches)
            _wait_for_card(run)
            began, worked, steps, left_s = time.monotonic(), time.thread_time(), 0, _SAMPLE_SECONDS
            while left_s > _SAMPLE_SECONDS / 4:
                for _ in range(int(max(1, left_s / (step_s + pauses_s)))):
                    yield
                    steps += 1
                    self._balance.end_step()
                    self._follow_worker(workers)
                took = time.monotonic() - began
                self._step_ms, still = 1000 * took / steps, 1 - (time.thread_time() - worked) / took
                left_s = _SAMPLE_SECONDS - took - steps * pauses_s
                if must_validate and took < _LONGEST_SECONDS and not self._has_validated():
                    left_s = max(left_s, _SAMPLE_SECONDS / 2)
                self.steps, left_s = steps, run.peers.agree([left_s])[0]
        for sampler in (*main, *others, *workers.values()):
            sampler.stop()
        self._main, self._workers = _stacks(main), _stacks(workers.values())
        if not self._main:
            run.flags.append("not_sampled")
        if others:
            unexplained = still * sum(self._main.values()) - self._asleep()
            self._main = threads.charged(self._main, _stacks(others), unexplained)

    def _has_validated(self) -> bool:
        """A rank that never does so does not hold up the others."""
        kinds = {pause.kind for pause in self._run.iterations.pauses}
        return "validation" in kinds or "validation" not in self._run.origins

    def files(self) -> set[str]:
        return {frame.file for stack in self._main for frame in stack if origins.owner(frame.file) is None}

    def _asleep(self) -> float:
        """Samples in which the main thread waits by design: for loader workers, or for a card's backward pass."""
        parts = {Part.BACKWARD} if self._run.clock.device.type == "cuda" else set()
        if self._workers:
            parts.add(Part.BATCHING)
        return sum(count for stack, count in self._main.items() if (at := stacks.place(stack)) and at.part in parts)

    def _follow_worker(self, samplers: dict[int, Sampler]) -> None:
        """One stands for all. Another takes its place if its epoch ends."""
        setup, current = self._run.setup, self._run.iterations.current
        workers = getattr(current and current.tap(), "_workers", None)
        if setup.sampler and workers and workers[0].pid not in samplers and len(samplers) < _MOST_WORKERS:
            samplers[workers[0].pid] = Sampler(setup.sampler, workers[0].pid, setup.mailbox)

    @contextlib.contextmanager
    def _wrapped(self) -> Iterator[None]:
        run, trained = self._run, self._run.trained()

        def drained(plain: Function, is_the_model: bool) -> Function:
            def call(*args: Any, **kwargs: Any) -> Any:
                if torch.is_grad_enabled():
                    self._validating.note_training()
                if is_the_model and torch.is_grad_enabled():
                    self._inputs.append((args, kwargs))
                if is_the_model and not torch.is_grad_enabled():
                    self.has_evaluated, output = True, _without_gradients(plain, args, kwargs)
                else:
                    output = plain(*args, **kwargs)
                _wait_for_card(run)
                self._note_shape()
                return output

            return call

        with Patches() as patches:
            for model in run.models.all:
                patches.set(model, "call", drained(model.call, [model] == trained))
            patches.add(run.steps.around_backward, lambda inner, *a, **k: drained(inner, False)(*a, **k))
            patches.add(run.steps.on_update, lambda optimizer: _wait_for_card(run))
            yield

    def _note_shape(self) -> None:
        if self._inputs:  # an epoch's last batch may have fewer rows
            given = batches.reachable_tensors(self._inputs[-1])
            self._shapes.add(tuple(each.shape[1:] for each in given if not each.is_nested))

    def figures(self) -> dict[str, Any]:
        shares = [share for given in self._inputs if (share := padding.share(*given)) is not None]
        self._inputs.clear()
        return self._balance.figures(self._step_ms) | {
            "padding_share": sum(shares) / len(shares) if shares else None,
            "input_shapes": len(self._shapes) or None,
            "sampled_step_ms": self._step_ms,
        }

    def rows(self, anatomy: Anatomy, loader: Site | None) -> Iterator[dict[str, Any]]:
        """Milliseconds of a sampled step. A worker's are those of the same length of its own time."""
        for process, counts in {"main": self._main, "worker": self._workers}.items():
            places: defaultdict[tuple[stacks.Place, Part], float] = defaultdict(float)
            for stack, count in counts.items():
                if found := stacks.place(stack):
                    validates = process == "main" and found.part != Part.CHECKPOINT and self._validating.holds(stack)
                    placed = stacks.fetching(found, stack) if validates or (process == "main" and not loader) else found
                    places[placed._replace(part=Part.VALIDATION) if validates else placed, _work(found)] += count
            total = sum(counts.values())
            for (found, work), count in places.items():
                site = found.frame or (loader if found.part in (Part.LOADING, Part.BATCHING) else None)
                yield {
                    "file": site and site.file,
                    "line": site and site.line,
                    "function": found.frame and found.frame.function,
                    "part": self._part(found, anatomy),
                    "work": work,
                    "place": process,
                    "call": found.call,
                    "ms": self._step_ms * count / total,
                }

    def _part(self, found: stacks.Place, anatomy: Anatomy) -> Part:
        if found.frame is None or found.part not in (Part.OTHER, Part.FORWARD):
            return found.part
        file, line, _ = found.frame
        traced = anatomy.parts.get((file, line))
        if traced == Part.LOOP:
            return traced
        if found.part == Part.FORWARD:
            return found.part
        is_torch = found.call is None or found.call.startswith("torch.")
        if traced and is_torch:
            return traced
        if not anatomy.is_traced and is_torch and (found.in_module or found.call):
            return Part.FORWARD
        updates_by_hand = not self._run.steps.stepped and ".grad" in linecache.getline(file, line)
        return Part.OPTIMIZER if updates_by_hand else Part.OTHER
