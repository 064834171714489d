"""Why ranks do not pay: each cause is found at its line, and the rate counts what is really trained on."""

import contextlib

import pytest

from scalesweep.trainables.process.node import Node
from support import ROOT, said

SLOW = ROOT.parent / "shared/slow/ranks"
DDP = """
dist.init_process_group("gloo")
rank, wrap = dist.get_rank(), nn.parallel.DistributedDataParallel
def sharded(batch=4):
    data = torch.rand(400_000, 4)
    return DataLoader(data, batch, sampler=torch.utils.data.DistributedSampler(data))
"""
PROFILED = {"gpus": 2, "probe": True, "job": {"profile": True}, "measure": {"min_seconds": 1}}


def kinds(outcome):
    assert outcome.status == "ok" and "probes_failed" not in outcome.flags
    return [each["kind"] for each in outcome.figures["findings"]]


@pytest.mark.alone
@pytest.mark.skipif(not SLOW.exists(), reason="needs the slow scripts")
@pytest.mark.parametrize(
    ("name", "kind", "samples"),
    [("nosync", "nosync", (128, 128)), ("unsharded", "unsharded", (32, 64)), ("lopsided", "uneven", (16, 16))],
)
def test_a_known_fault_of_ranks_gets_a_true_count_and_its_line_and_its_repair_neither(name, kind, samples, trial):
    with contextlib.chdir(SLOW):
        slow, repaired = (trial(script=f"python {SLOW / name}.py {flag}", **PROFILED) for flag in ("", "--repaired"))
    for outcome, count in zip((slow, repaired), samples, strict=True):
        assert outcome.figures["samples_per_s"] == pytest.approx(count * outcome.figures["steps_per_s"])
    assert kinds(slow)[0] == kind and slow.figures["findings"][0]["code"].endswith("# cause")
    assert kind not in kinds(repaired) and ("same_batches" in slow.flags) == (name == "unsharded")


def test_ranks_that_read_files_of_their_own_by_the_same_indices_all_count(script):
    outcome = script(DDP + "train(wrap(Net()), DataLoader(torch.rand(4000, 4) + rank, 4))", gpus=2)
    assert outcome.figures["global_batch"] == 8 and "same_batches" not in outcome.flags


def test_a_needless_search_for_unused_parameters_is_tried_without(script):
    code = """
search = dist.Reducer.prepare_for_backward
dist.Reducer.prepare_for_backward = lambda reducer, outputs: outputs and time.sleep(0.05) or search(reducer, outputs)
model = wrap(Net(), find_unused_parameters=True)  # cause
train(model, sharded())
"""
    outcome = script(DDP + code, **PROFILED)
    (found,) = (each for each in outcome.figures["findings"] if each["kind"] == "unused")
    assert found["gain_measured"] and found["code"].endswith("# cause")


@pytest.mark.parametrize(
    ("work", "kind"),
    [
        ("time.sleep(0.1)  # cause", "line"),
        ("model.eval(), time.sleep(0.4), model.train()  # cause", "validation"),
    ],
)
def test_what_one_rank_does_while_the_other_waits_is_blamed_and_not_the_wait(work, kind, script):
    code = f"""
optimizer = sgd(model := wrap(Net()))
for step, batch in enumerate(sharded()):
    model(batch).sum().backward()
    optimizer.step()
    if rank == 0 and step % {4 if kind == "validation" else 1} == 0:
        {work}
    dist.barrier()
"""
    outcome = script(DDP + code, **PROFILED)
    found = outcome.figures["findings"][0]
    assert found["kind"] == kind and found["code"].endswith("# cause") and "Only rank 0" in found["detail"]
    assert "exchange" not in kinds(outcome)


def test_ranks_that_stall_in_turn_are_told_from_one_straggler(script):
    code = """
class Turns(Net):
    calls = rank
    def forward(self, x):
        self.calls += 1
        time.sleep(0.2 * (self.calls % 2))
        return super().forward(x)
train(wrap(Turns()), sharded())
"""
    assert script(DDP + code, **PROFILED).figures["waiting_share"] > 0.3


def test_a_rank_has_the_exchanges_levers_and_not_slurms_task(script, monkeypatch):
    code = """
say(slurm=sorted(name for name in os.environ if name.startswith("SLURM_")))
optimizer = sgd(model := wrap(Net(), find_unused_parameters=True))
for step, batch in enumerate(sharded()):
    model(batch).sum().backward()
    if step % 2:
        optimizer.step()
        optimizer.zero_grad()
"""
    for name in ("PROCID", "NTASKS", "NTASKS_PER_NODE", "LOCALID", "JOB_ID"):
        monkeypatch.setenv(f"SLURM_{name}", "1")
    settings = dict.fromkeys(["no_sync", "static_graph", "bucket_views", "compress_gradients"], True) | {
        "bucket_mib": 2
    }
    with contextlib.closing(Node()) as node:
        outcome = script(DDP + code, gpus=2, job={"guarded": True}, on=node, **settings)
    assert {axis: outcome.figures[axis] for axis in settings} == settings
    assert said(outcome) == [{"slurm": ["SLURM_JOB_ID"]}] * 2


@pytest.mark.cold
def test_an_exchange_that_outlasts_the_profiled_step_writes_to_no_freed_memory(script, monkeypatch):
    code = """
from scalesweep.trainables.probes.anatomy import OperatorsOnly
spoilt = 0
for _ in range(10):
    with OperatorsOnly(use_kineto=True):
        time.sleep(0.1 * rank)
        exchanges = [dist.all_reduce(torch.ones(4), async_op=True) for _ in range(2)]
        time.sleep(0.02)
    reused = [bytearray(b"x" * (2**power + 4096 * more)) for power in range(10, 18) for more in range(12)]
    [each.wait() for each in exchanges], time.sleep(0.01)
    spoilt += any(each.strip(b"x") for each in reused)
say(spoilt=spoilt)
train(wrap(Net()), sharded())
"""
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")  # or only gloo's own threads would get that memory again
    with contextlib.closing(Node()) as node:
        assert said(script(DDP + code, gpus=2, on=node)) == [{"spoilt": 0}] * 2
