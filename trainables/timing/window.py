"""Which steps count, and the rate a long run would see. Pure arithmetic; docs/reference/measuring.md says why."""

import math
from dataclasses import dataclass

import numpy as np

from scalesweep.trainables.timing.messages import Rhythm

# Student's t at 97.5% for 3 to 10 blocks.
_T = {3: 4.303, 4: 3.182, 5: 2.776, 6: 2.571, 7: 2.447, 8: 2.365, 9: 2.306, 10: 2.262}
_LONG = 4  # times the median step
_RARE = 0.02  # of the steps
_REFILL_ROUNDS = 2  # a DataLoader's usual prefetch


@dataclass(frozen=True)
class Steps:
    seconds: np.ndarray
    wait: np.ndarray
    samples: np.ndarray
    first: np.ndarray  # begins an epoch
    skipped: np.ndarray  # the gradient scaler left the optimizer out

    @property
    def busy(self) -> np.ndarray:
        return np.maximum(self.seconds - self.wait, 0)


@dataclass(frozen=True)
class Window:
    index: np.ndarray  # the steps measured
    seconds: float  # their time
    step_s: float  # includes restart_s
    restart_s: float  # a step's share of epoch restarts
    samples: float  # per step
    margin: float  # relative half-width of the 95% interval
    is_whole: bool  # it is made of whole epochs, with all that the script does between them


def warm_up(steps: Steps) -> int:
    """The number of warm-up steps, judged against the later half of the run."""
    count = len(steps.seconds)
    half = count // 2
    end = 2  # optimizer state appears in the first step, and DDP rebuilds its buckets in the second
    if half <= end:
        return end
    busy = steps.busy
    # A pause that recurs is part of the job; one that the later half never repeats is warm-up.
    limit = max(2 * busy[half:].max(), 0.05 * steps.seconds[half:].sum())
    one_off = np.flatnonzero((busy[:half] > limit) & ~steps.first[:half])
    if len(one_off):
        end = max(end, int(one_off[-1]) + 1)
    usual = 1.1 * max(float(np.median(busy[half:])), float(busy[half:].mean()))
    while end < half and (busy[end] > usual or (steps.skipped[end] and end < 16)):
        end += 1
    return end


def awaits_repeat(steps: Steps, window: Window) -> bool:
    """Whether one long step weighs on the window, and came too late for `warm_up` to say if it recurs."""
    inner = window.index[~steps.first[window.index]]
    if len(inner) < 2:
        return False
    second, longest = inner[np.argsort(steps.busy[inner])[-2:]]
    stands_out = steps.busy[longest] > max(4 * steps.busy[second], 0.2 * window.seconds)
    return bool(stands_out and longest >= len(steps.seconds) // 2)


def refilled(steps: Steps, start: int, rhythm: Rhythm) -> int:
    """Where the window begins after a drain. Until the queues are full all workers run at once, which slows steps."""
    size, half, busy = rhythm.round, (start + len(steps.seconds)) // 2, steps.busy
    begin = end = start + int(steps.first[start])
    if not size or steps.first[begin:].any():
        return start
    later = busy[half:].mean()
    while end < len(busy):
        if end + size <= half:
            usual = later
        elif end < begin + _REFILL_ROUNDS * size:
            usual = np.median(busy[half:])  # the later half is too short to be free of the refill itself
        else:
            break
        if busy[end : end + size].mean() <= 1.05 * usual:
            break
        end += size
    return min(end, len(busy)) if end > begin else start


def staggered(steps: Steps, start: int, rhythm: Rhythm) -> int:
    """Workers begin one after another. If they then keep up, the waits in their first round belong to the restart."""
    late = start + np.flatnonzero(((steps.wait > 0.25 * steps.busy) & ~steps.first)[start:])
    second_round = _latest_start(steps) + rhythm.round
    if len(late) and late[-1] < second_round < len(steps.seconds) and not steps.first[start + 1 :].any():
        return int(late[-1]) + 1
    return start


def _latest_start(steps: Steps) -> int:
    return int(np.flatnonzero(steps.first)[-1]) if steps.first.any() else 0


def has_backlog(steps: Steps, drained: int, start: int, rhythm: Rhythm) -> bool:
    """Whether batches may have piled up between a drain and `start`. The refill's own slow steps are too brief."""
    if drained >= start - 1 or steps.first[start]:
        return False
    if drained < 0 or _waits(steps, start):
        return True
    usual = np.median(steps.busy[start:])
    round_s = max(rhythm.round * usual, steps.wait[drained])
    return bool((steps.busy[drained + 1 : start] - usual).sum() > 0.5 * round_s)


def _waits(steps: Steps, start: int) -> bool:
    inner = start + np.flatnonzero(~steps.first[start:])
    return bool(not len(inner) or steps.wait[inner].sum() > 0.02 * steps.seconds[inner].sum())


def is_starved(steps: Steps, start: int, rhythm: Rhythm) -> bool:
    """Whether the loader may be what sets the pace, so that only whole rounds of its workers can be trusted."""
    if not rhythm.round:
        return False
    if _waits(steps, start):
        return True
    # An epoch's first batch takes as long as a whole round. No wait so far proves little if that was slow: the
    # steps may have lived on batches prefetched during warm-up, or on the first round alone.
    latest = _latest_start(steps)
    slow = steps.wait[latest] > 0.6 * rhythm.round * np.median(steps.busy[start:][~steps.first[start:]])
    return bool(slow and (latest < start or len(steps.seconds) - latest <= rhythm.round + 1))


def has_short_epochs(steps: Steps, start: int, rhythm: Rhythm, starved: bool, min_seconds: float) -> bool:
    if rhythm.epoch is None:
        return False
    epoch_s = rhythm.epoch * steps.seconds[start:].mean()
    return bool(epoch_s <= min_seconds * (2 if rhythm.round else 1) or (starved and rhythm.epoch <= 3 * rhythm.round))


def estimate(steps: Steps, start: int, rhythm: Rhythm, starved: bool, short: bool) -> Window | None:
    """The rate over the steps from `start`: of whole epochs if there are any, else of whole rounds or periods."""
    bounds = start + np.flatnonzero(steps.first[start:])
    size = rhythm.round if starved and rhythm.round else 1 if len(bounds) else _period(steps.busy[start:])
    pieces = []
    for begin, end in zip([start, *(bounds + 1)], [*bounds, len(steps.seconds)], strict=True):
        pieces.append(np.arange(begin, begin + (end - begin) // size * size))
    inner = np.concatenate(pieces)
    margin = _margin(steps, inner, np.arange(0, len(inner) + 1, size))

    if len(bounds) >= 2:
        index = np.arange(bounds[0] + 1, bounds[-1] + 1)
        if len(bounds) > 3 or (short and rhythm.round):
            margin = _margin(steps, index, bounds - bounds[0])
        step_s = float(steps.seconds[index].mean())
        extra = steps.wait[bounds[1:]].mean() - (steps.wait[inner].mean() if len(inner) else 0)
        restart_s = max(0.0, float(extra)) * (len(bounds) - 1) / len(index)
    elif len(inner) and not short:
        index = inner
        restart_s = restart_share(steps, inner, rhythm)
        step_s = float(steps.seconds[index].mean()) + restart_s
    else:
        return None
    seconds, samples = float(steps.seconds[index].sum()), float(steps.samples[index].mean())
    return Window(index, seconds, step_s, restart_s, samples, margin, len(bounds) >= 2)


def _period(busy: np.ndarray) -> int:
    """Of long steps that come regularly, as after each rollout, or at epochs that no loader shows. Else 1."""
    if len(busy) < 2:
        return 1
    is_long = busy > max(_LONG * np.median(busy), 0.3 * np.sort(busy)[-2])
    if len(at := np.flatnonzero(is_long)) < 2 or busy[at].sum() < 0.1 * busy.sum():
        return 1
    period = int(np.bincount(np.diff(at)).argmax())
    due = is_long[np.bincount(at % period).argmax() :: period]
    return period if len(due) > 1 and due.all() else 1


def restart_share(steps: Steps, inner: np.ndarray, rhythm: Rhythm) -> float:
    """What each step owes for the start of an epoch too long to measure whole."""
    if rhythm.epoch in (None, math.inf) or not (steps.first.any() and rhythm.restarts):
        return 0.0
    assert rhythm.epoch
    latest = _latest_start(steps)
    idle = float(steps.wait[inner].mean())
    busy = float(steps.seconds[inner].mean()) - idle
    delay = min(steps.wait[latest], steps.seconds[latest] - busy)  # less what queued kernels hid
    delay += steps.wait[latest + 1 : min(inner[0], latest + rhythm.round)].sum()
    # The first round's loading is inside that delay, and nothing is loaded during the last round.
    last_round = (math.ceil(rhythm.epoch) - 1) % max(rhythm.round, 1) + 1
    return max(0.0, float(delay) - last_round * idle) / rhythm.epoch


def rare_share(steps: Steps, index: np.ndarray) -> float:
    """What each of these steps holds of a few long ones, which a short replay would not meet."""
    busy = steps.busy[index]
    is_long = busy > _LONG * (usual := np.median(busy))
    return float((busy[is_long] - usual).sum() / len(busy)) if is_long.mean() < _RARE else 0.0


def pause_share(pauses: dict[int, float], steps: Steps, epoch: float | None) -> float | None:
    """What each step owes for pauses of one kind, given their seconds by step. None if their period is not known."""
    first, *later = sorted(pauses)
    if not later:
        return pauses[first] / epoch if steps.first[first] and first and epoch and epoch != math.inf else None
    # The last may have been the last for good.
    period = max((later[-1] - first) / len(later), (len(steps.seconds) - first) / len(pauses))
    return sum(pauses[step] for step in later) / len(later) / period


def _margin(steps: Steps, index: np.ndarray, edges: np.ndarray) -> float:
    """By batch means, since neighbouring steps are correlated. Blocks are cut only at `edges`."""
    blocks = min(len(edges) - 1, max(_T))
    if blocks < min(_T):
        return math.inf
    cuts = edges[np.linspace(0, len(edges) - 1, blocks + 1).astype(int)[:-1]]
    seconds = np.add.reduceat(steps.seconds[index], cuts)
    samples = np.add.reduceat(steps.samples[index], cuts)
    if not samples.sum():
        return math.inf
    residual = seconds - samples * seconds.sum() / samples.sum()
    return float(_T[blocks] * residual.std(ddof=1) / math.sqrt(blocks) / seconds.mean())
