"""One process hosts several trials, each with its own levers, as if it had been started with them."""

import json

import pytest

from support import alive, assert_rate, said, until, write_script

STAYS, GOES_ON = {"guarded": True, "stays": True}, {"guarded": True, "stays": True, "continues": True}
# Reading a batch takes 40 ms, and a step 20.
CODE = """
class Data(torch.utils.data.Dataset):
    x = torch.rand(400, 4)
    def __len__(self):
        return 400
    def __getitem__(self, at):
        time.sleep(0.01)
        return self.x[at] + {noise}

model = nn.Sequential(nn.Linear(4, 4), Net())
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters())
torch.manual_seed(int(os.getenv("RANK", 0)))
batches = DataLoader(Data(), 4, shuffle=True)
for epoch in range({epochs}):
    for batch in batches:
        optimizer.zero_grad()
        model(batch).abs().mean().backward()
        optimizer.step()
        exchanges = getattr(model, "require_backward_grad_sync", None)
        say(pid=os.getpid(), lr=optimizer.param_groups[0]["lr"], exchanges=exchanges)
"""
PLAIN = CODE.format(noise=0, epochs=999)


def pid(outcome):
    return said(outcome)[-1]["pid"]


def test_levers_go_in_and_come_out_and_each_trial_has_its_own_rate_and_settings(script):
    first = script(PLAIN, job=STAYS | {"steps": 16}, probe=True)
    assert_rate(first, 4 / 0.06)
    assert len(first.losses) == 16 and "switch_s" not in first.figures
    for grid, step_s in (({"cache": "host", "precision": "bf16"}, 0.02), ({"workers": 4}, 0.0204), ({}, 0.06)):
        outcome = script(PLAIN, job=GOES_ON, probe=True, **grid)
        assert_rate(outcome, 4 / step_s)
        expected = {"cache": "none", "workers": 0, "precision": "default"} | grid
        assert {axis: outcome.figures[axis] for axis in expected} == expected
        assert pid(outcome) == pid(first) and said(outcome)[0]["lr"] == 1e-3 and "startup_s" not in outcome.figures
    last = script(PLAIN)
    assert pid(last) != pid(first) and until(lambda: not alive(pid(first)))


def test_a_process_that_began_with_levers_runs_without_them_and_keeps_what_it_compiled(script):
    code = PLAIN.replace("say(pid=os.getpid(),", "say(pid=os.getpid(), graphs=graphs_compiled(),")
    code = "from scalesweep.trainables.levers.compile import graphs_compiled\n" + code.replace(
        "Net())", "nn.Linear(4, 1))"
    )
    recipe = {"compile": True, "precision": "bf16", "workers": 2}
    first = script(code, job=STAYS | {"steps": 16}, **recipe)
    plain, again = script(code, job=GOES_ON), script(code, job=GOES_ON | {"stays": False}, **recipe)
    assert {axis: plain.figures[axis] for axis in recipe} == {"compile": False, "precision": "default", "workers": 0}
    assert {axis: again.figures[axis] for axis in recipe} == recipe and pid(again) == pid(first)
    assert said(again)[-1]["graphs"] == said(first)[-1]["graphs"] > 0


def patch(folder, settings):
    line = b"import scalesweep.trainables\nscalesweep.trainables.apply('recipe.json')\n"
    recipe = {"device": "cpu", "point": "", "format": 1, "settings": settings}
    files = {"train.py": line + (folder / "train.py").read_bytes(), "recipe.json": json.dumps(recipe).encode()}
    return STAYS | {"steps": 16, "patched": files, "adopts": True}


@pytest.mark.cold
def test_a_patched_script_learns_as_under_its_levers_and_then_runs_without_them(script, tmp_path):
    recipe = {"precision": "bf16", "workers": 2}
    levered = script(PLAIN, job={"guarded": True, "steps": 16}, **recipe)
    first, plain = script(PLAIN, job=patch(tmp_path, recipe), **recipe), script(PLAIN, job=GOES_ON)
    assert first.losses == levered.losses and {axis: first.figures[axis] for axis in recipe} == recipe
    assert {axis: plain.figures[axis] for axis in recipe} == {"precision": "default", "workers": 0}
    assert pid(plain) == pid(first) and not any(name.endswith("recipe.json") for name in plain.inputs.files)


def test_a_patched_script_must_bring_every_setting_about_by_itself(script, tmp_path):
    write_script(tmp_path, PLAIN)
    outcome = script(PLAIN, job=patch(tmp_path, {"precision": "bf16"}), precision="bf16", workers=2)
    assert outcome.status == "skipped" and "workers=2, but the training ran with 0" in outcome.error


def test_plain_edits_bring_them_about_too(script, tmp_path):
    switches = "torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True\n"
    write_script(tmp_path, switches + PLAIN.replace("shuffle=True", "shuffle=True, num_workers=2"))
    job = STAYS | {"patched": {"train.py": (tmp_path / "train.py").read_bytes()}, "adopts": True}
    recipe = {"precision": "tf32", "cudnn_benchmark": True, "workers": 2}
    outcome = script(PLAIN, job=job, **recipe)
    assert outcome.status == "ok" and {axis: outcome.figures[axis] for axis in recipe} == recipe


def test_no_epoch_is_longer_than_its_loader(script):
    code = PLAIN.replace("400", "640").replace("time.sleep(0.01)", "pass")
    code = code.replace(
        "for batch in batches:", "for at, batch in enumerate(batches):\n        assert at < len(batches)"
    )
    outcomes = [script(code, job=GOES_ON, probe=True) for _ in range(7)]
    assert {pid(each) for each in outcomes} == {pid(outcomes[0])}
    assert all(each.figures["replay_host_ms"] and "probes_failed" not in each.flags for each in outcomes)


def test_a_probe_that_reads_past_an_epochs_end_leaves_the_loader_to_the_next_levers(script):
    code = PLAIN.replace("400", "16").replace("time.sleep(0.01)", "pass")
    code = code.replace("for batch in batches:", "for at, batch in enumerate(batches):").replace("say(", "say(at=at, ")
    for _ in range(2):
        script(code, job=GOES_ON, probe=True)
        outcome = script(code, job=GOES_ON, workers=1)
        assert outcome.figures["workers"] == 1 and max(each["at"] for each in said(outcome)[1:]) == 3


def test_a_lever_that_steps_aside_leaves_the_process_for_the_next(script):
    code = CODE.format(noise="torch.rand(4)", epochs=999)
    first, refused = script(code, job=STAYS), script(code, job=GOES_ON, cache="host")
    assert refused.status == "skipped" and "random augmentation" in refused.error
    after = script(code, job=GOES_ON | {"stays": False}, workers=4)
    assert after.status == "ok" and pid(after) == pid(first) and not alive(pid(first))


@pytest.mark.parametrize("grid", [{"cudnn_benchmark": True}, {"batch_per_gpu": 8}], ids=str)
def test_a_setting_that_cannot_be_switched_gets_a_new_process(script, grid):
    first, second = script(PLAIN, job=STAYS), script(PLAIN, job=GOES_ON | {"stays": False}, **grid)
    assert second.status == "ok" and pid(second) != pid(first)


def test_a_script_that_comes_to_its_end_is_started_again(script):
    code = CODE.format(noise=0, epochs=1)
    outcomes = [script(code, job=GOES_ON | {"stays": turn < 11}) for turn in range(12)]
    assert {each.status for each in outcomes} == {"ok"} and 1 < len(set(map(pid, outcomes))) < 12


def test_ranks_switch_together(script):
    first = script(PLAIN, job=STAYS, gpus=2)
    for grid in ({"bucket_views": True, "cache": "host"}, {"fused_optimizer": True}):
        outcome = script(PLAIN, job=GOES_ON, gpus=2, probe=True, **grid)
        assert_rate(outcome, 8 / (0.02 if "cache" in grid else 0.06))
        assert pid(outcome) == pid(first) and outcome.figures["bucket_views"] == ("cache" in grid)
        assert outcome.figures["replay_alone_ms"] and all(each["exchanges"] for each in said(outcome)[:4])
    assert script(PLAIN).status == "ok"


def test_weights_that_a_lever_has_spoilt_are_not_held_against_the_next(script):
    code = CODE.format(noise="1e6", epochs=999)
    first, spoilt = script(code, job=STAYS), script(code, job=STAYS | {"guarded": False}, precision="fp16")
    after = script(code, job=GOES_ON | {"stays": False})
    assert "nonfinite_loss" in spoilt.flags and not after.flags and len({pid(first), pid(spoilt), pid(after)}) == 3


@pytest.mark.gpu
def test_a_worker_that_pickles_a_tensor_leaves_the_trials_clock_alone(script):
    code = """
import pickle
optimizer = sgd(model := nn.Linear(4, 1).cuda())
batches = DataLoader(torch.ones(40, 4), 4, num_workers=1, collate_fn=lambda rows: pickle.loads(pickle.dumps(rows[0])))
while True:
    for batch in batches:
        model(batch.cuda()).sum().backward()
        optimizer.step()
"""
    assert script(code).status == "ok"


def test_an_epochs_start_serves_as_the_drain_that_was_asked_for_at_its_last_step(script):
    """A loader that fetches ahead, as timm's does, has no fetch in that step."""
    code = """
taps = sys.modules["scalesweep.trainables.process.boot"]._conductors[0].run.taps
optimizer, batches = sgd(model := Net()), loader(4, 12)
for epoch in range(999):
    for batch in batches:
        model(batch).sum().backward()
        optimizer.step()
    say(passes=taps.opened - epoch)
    taps.drain = True
"""
    assert {each["passes"] for each in said(script(code))} == {1}
