"""The meter, replayed on steps recorded on an H100: ResNet-50 with 16 workers on 16 cores. Times are in ms.

After a drain all workers run at once, and take the training process's core for a while.
"""

import itertools
import os

import pytest
import torch

from scalesweep.trainables.timing import recorder
from scalesweep.trainables.timing.clock import Clock, Mark
from scalesweep.trainables.timing.messages import Hello, Rhythm
from scalesweep.trainables.timing.meter import Meter
from scalesweep.trainables.timing.recorder import Next, Recorder
from scalesweep.trainables.vocabulary.job import Measure

REFILLS = {  # by the step's steady time
    88: [241, 192, 165, 192, 194, 111, 92, 91, 92, 91, 92, 93, 92, 93, 92, 96, 187],
    92: [159, 210, 132, 145, 145, 87, 89, 94, 91, 92, 101, 98, 94, 97, 110, 116, 98],
    75: [112, 184, 163, 86, 77, 88, 92, 91, 89, 81, 82, 80, 75, 88, 145, 209, 99, 91, 82, 80, 79, 87],
    170: [203, 199, 208, 198, 197],
}


class Played(Clock):
    now = 0.0

    def mark(self):
        return Mark(Played.now)


class Line:
    """Joins a recorder to a meter in the same process."""

    def __init__(self, measure):
        self.measure, self.messages = measure, 0

    def send(self, message):
        self.messages += 1
        if isinstance(message, Hello):
            self.meter = Meter(self.measure, message)
        else:
            self.answer = self.meter.tell(message) if message else self.meter.report()

    def recv(self):
        return self.answer


@pytest.fixture(autouse=True)
def played_time(monkeypatch):
    monkeypatch.setattr(recorder, "monotonic", lambda: Played.now)


def replay(steady, refill, restart=1800, max_seconds=4, give_up_below=0, waits=lambda number: 0):
    """The report, and the number of drains."""
    hello = Hello(0, os.getpid(), Played.now, give_up_below)
    steps = Recorder(Played(torch.device("cpu")), Line(Measure(2, max_seconds)), hello)
    steps.rhythm = Rhythm(16, 780)
    for drains in itertools.count():
        busy = itertools.chain([steady], refill if drains else [], itertools.repeat(steady))
        for number, each in enumerate(busy):
            wait = (waits(number) if number else restart) / 1000
            Played.now += wait + each / 1000
            if (verdict := steps.step(1, 0, wait, not number, False)) is Next.STOP:
                return steps.report(), drains
            if verdict is Next.DRAIN:
                break


@pytest.mark.parametrize("max_seconds", [2, 4, 30])
@pytest.mark.parametrize("steady", REFILLS)
def test_a_window_is_never_spent_on_the_refill(steady, max_seconds):
    report, drains = replay(steady, REFILLS[steady], max_seconds=max_seconds)
    assert report.figures["step_ms"] == pytest.approx(steady + 1800 / 780, rel=0.03) and drains == 1


@pytest.mark.parametrize("starved_ms", [0, 400])
def test_workers_that_begin_late_cost_a_restart_and_only_those_that_stay_late_a_step(starved_ms):
    def waits(number):
        late = {1: 168, 4: 113}
        return 4 + late.get(number, 0) + (number % 16 == 0) * max(0, starved_ms - (number == 16) * sum(late.values()))

    report, _ = replay(130, [], restart=840, max_seconds=2, waits=waits)
    assert report.figures["step_ms"] == pytest.approx(134 + starved_ms / 16 + 1121 / 780, rel=0.01)


@pytest.mark.parametrize(("share", "cut"), [(0.85, False), (1.5, True)])
def test_a_search_does_not_give_up_on_the_refill(share, cut):
    report, _ = replay(88, REFILLS[88], restart=700, give_up_below=share * 1000 / 88)
    assert ("cut_short" in report.flags) == cut


def test_a_long_pause_after_a_drain_is_drained_again():
    report, drains = replay(88, iter([88, 88, 1500]), max_seconds=30)
    assert drains == 2 and report.figures["step_ms"] == pytest.approx(88 + 1800 / 780, rel=0.02)


def test_short_steps_are_seldom_judged():
    line, began = Line(Measure()), Played.now
    steps = Recorder(Played(torch.device("cpu")), line, Hello(0, os.getpid(), began))
    steps.rhythm = Rhythm(4, 1e6)
    while True:
        Played.now += 0.0025
        if steps.step(1, 0, 0, False, False) is Next.STOP:
            break
    assert line.messages <= 14 and 2 <= Played.now - began < 2.3
