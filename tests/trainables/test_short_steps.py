"""Short steps that are all alike at first. What breaks the pattern later must still be counted rightly."""

import textwrap

import numpy as np
import pytest

WINDOW = {"min_seconds": 1, "max_seconds": 1}
LOOP = """
model, batches = nn.Linear(4, 1), {batches}
optimizer, number = sgd(model), 0
while True:
    for batch in batches:
        time.sleep(0.004)
        number += 1
{step}
{between}
"""
STEP = "model(batch).mean().backward()\noptimizer.step()\noptimizer.zero_grad()"


@pytest.fixture
def short(script):
    def run(step=STEP, between="", batches="loader(4, 40000)"):
        code = LOOP.format(
            batches=batches, step=textwrap.indent(step, " " * 8), between=textwrap.indent(between, "    ")
        )
        outcome = script(code, measure=WINDOW)
        assert outcome.status == "ok"
        return outcome, {name: np.array(values) for name, values in outcome.steps[0].items()}

    return run


def test_epochs_their_short_last_batches_and_validation(short):
    validate = "model.eval()\nfor batch in loader(50, 100):\n    time.sleep(0.05)\nmodel.train()"
    outcome, steps = short(between=validate, batches="loader(4, 159)")
    assert list(steps["samples"][:120]) == 3 * ([4] * 39 + [3])
    assert list(np.flatnonzero(steps["epoch_start"])[:3]) == [0, 40, 80]
    assert outcome.figures["validation_ms"] == pytest.approx(100 / 40, rel=1e-3) and steps["step_ms"][
        40
    ] == pytest.approx(4, rel=1e-3)


@pytest.mark.parametrize("given_up", ["model(batch)", "model(batch).mean().backward()"])
def test_batches_that_are_given_up_only_later(short, given_up):
    skip = f"if number > 40 and number % 3 == 0:\n    {given_up}\n    optimizer.zero_grad()\n    continue\n"
    outcome, steps = short(skip + STEP)
    assert set(steps["samples"][steps["measured"]]) == {4} and "skipped_batches" in outcome.flags


def test_accumulation_that_begins_later(short):
    _, steps = short("model(batch).mean().backward()\nif number <= 40 or number % 2 == 0:\n    optimizer.step()")
    assert list(steps["samples"][:60]) == [4] * 40 + [8] * 20


def test_a_checkpoint_between_the_backward_pass_and_the_step(short):
    save = "if number % 50 == 0:\n    torch.save(model.state_dict(), 'c.pt')\noptimizer.step()"
    outcome, steps = short("model(batch).mean().backward()\n" + save)
    assert set(steps["samples"]) == {4} and outcome.figures["checkpoint_s"] > 0


def test_a_framework_that_reads_ahead(short):
    _, steps = short(batches="(a for a, _ in itertools.pairwise(loader(4, 40000)))")
    assert set(steps["samples"][2:]) == {4}
