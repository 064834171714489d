"""Under DDP every rank trains as it would have, and none is left waiting, whatever one of them does alone."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from support import HERE

LOOP = """
import torch.distributed as dist
torch.backends.cudnn.allow_tf32 = False
rank = dist.get_rank()
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 2)
        self.spare, self.uses_spare, self.gain = nn.Linear(16, 2), True, 1
    def forward(self, x):
        h = self.norm(self.first(x)).tanh()
{forward}
        return self.gain * self.last(h) + (self.spare(h) if self.uses_spare else 0)
net, extra = Net().to(device), []
model = nn.parallel.DistributedDataParallel(net, {options})
optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=0.1)
for count, x in enumerate(torch.randn(2, 96, 16, 8)[rank].to(device), 1):
    late, is_last = count > 48, count % 4 == 0
{before}
    loss = (model(x) - x[:, :2]).square().mean()
    loss.backward()
{after}
    if is_last:
        extra.append(nn.utils.clip_grad_norm_(model.parameters(), 1))
        optimizer.step()
        optimizer.zero_grad()
result = [each.float().abs().sum().item() for each in (*model.state_dict().values(), *extra)]
"""
SEARCH = "find_unused_parameters=True"
NO_SYNC, STATIC, VIEWS = {"no_sync": True}, {"static_graph": True}, {"bucket_views": True}


def loop(before="", after="", options="", forward=""):
    parts = {"before": (before, 4), "after": (after, 4), "forward": (forward, 8)}
    return LOOP.format(options=options, **{name: textwrap.indent(text, " " * by) for name, (text, by) in parts.items()})


READ = "extra.append(net.last.weight.grad.norm())"
ALL = NO_SYNC | STATIC | VIEWS | {"bucket_mib": 1}
LIVE = loop(
    f"""
from scalesweep.trainables import levers
if training and count == 21: (switch := levers.installed(training, {ALL})).__enter__()
if training and count == 61: switch.__exit__(None, None, None)
net.uses_spare = count % 16 < 8
if count == 96: extra.append(torch.tensor([model.find_unused_parameters, model.gradient_as_bucket_view]))
""",
    options=SEARCH,
)
# Each with its levers, and the least share of the steps in which they all act.
CASES = {
    "accumulation": (loop(), NO_SYNC, 0.9),
    "a step that ends early": (loop("is_last |= count in (50, 71)"), NO_SYNC, 0.8),
    "longer steps": (loop("is_last = count % (8 if late else 4) == 0"), NO_SYNC, 0.9),
    "a read on one rank": (loop(after=f"if rank == 1 and count in (50, 71): {READ}"), NO_SYNC, 0.9),
    "a read on one rank before a collective": (
        loop(after=f"if rank == 0 and count in (50, 71): {READ}\ndist.all_reduce(loss.detach())"),
        NO_SYNC,
        0.9,
    ),
    "clipping after each pass": (loop(after="if late: nn.utils.clip_grad_norm_(net.parameters(), 0.1)"), NO_SYNC, 0.4),
    "a hook on one rank": (
        loop(f"if count == 50 and rank: net.last.weight.register_post_accumulate_grad_hook(lambda _: {READ})"),
        NO_SYNC,
        0.4,
    ),
    "the script's own no_sync": (
        loop(after="if late:\n    with model.no_sync(): model(x).sum().mul(0.01).backward()\n    is_last = False")
        + "result = result[:-1] + [net.last.weight.grad.norm().item()]",
        NO_SYNC,
        0.4,
    ),
    "another model's backward pass": (
        loop().replace(
            "    loss.backward()", "    nn.Linear(2, 2)(torch.ones(2)).sum().backward()\n    loss.backward()"
        ),
        NO_SYNC,
        0.9,
    ),
    "a needless search": (loop(options=SEARCH), STATIC, 0.9),
    "a layer that all ranks drop": (loop("net.uses_spare = not late", options=SEARCH), STATIC, 0.9),
    "a layer that one rank drops": (loop("net.uses_spare = not (late and rank)", options=SEARCH), STATIC, 0.9),
    "a layer that comes and goes": (
        loop("net.uses_spare = (count + rank) % 11 < 2\nis_last |= count == 71", options=SEARCH),
        NO_SYNC | STATIC | VIEWS,
        0.8,
    ),
    "buckets": (loop(), VIEWS | {"bucket_mib": 1}, 0.9),
    "a gradient that one rank keeps": (
        loop(after="if late and is_last and rank: extra += [net.last.weight.grad, net.first.weight.grad[0]]"),
        VIEWS,
        0.4,
    ),
    "gradients that are zeroed in place": (loop().replace("zero_grad()", "zero_grad(False)"), VIEWS | NO_SYNC, 0.9),
    "graphs": (loop(), {"cuda_graphs": True, "fused_optimizer": True} | NO_SYNC | VIEWS, 0.8),
    "graphs beside a search": (
        loop("net.uses_spare = not (late and rank)", options=SEARCH),
        {"cuda_graphs": True},
        0.8,
    ),
    "graphs that one rank gives up": (
        loop("net.gain = 1 + late * rank * count / 100"),
        {"cuda_graphs": True} | NO_SYNC,
        0.4,
    ),
    "compile": (loop("net.gain = 1 + late * rank"), {"compile": True} | NO_SYNC, 0.9),
    "a model that gathers": (
        loop("net.gain = 1 + late * rank", forward="dist.all_reduce(mean := h.detach().mean(0))\nh = h - mean / 2"),
        {"precision": "bf16"},
        0.9,
    ),
    "fp16": (loop("net.gain = 1 + late * rank"), {"precision": "fp16"}, 0),
    "levers that go in and come out": (LIVE, {}, 0.3),
    "compression": (loop(), {"compress_gradients": True} | NO_SYNC, 0.9),
}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def ranks(request, tmp_path_factory):
    """What came of each case, on each rank. On a GPU the ranks share the card."""
    folder, processes = tmp_path_factory.mktemp("ranks"), []
    (folder / "cases").write_text(json.dumps({name: case[:2] for name, case in CASES.items()}))
    for rank in range(2):
        variables = {
            "NCCL_HOSTID": str(rank),
            "NCCL_IB_DISABLE": "1",
            "PYTHONPATH": f"{HERE.parent}:{os.environ['PYTHONPATH']}",
        }
        variables |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
        command = [sys.executable, "-m", "support.ranks", request.param, folder / "meeting", str(rank)]
        with (folder / "cases").open() as cases, (folder / f"{rank}.jsonl").open("w") as output:
            processes.append(subprocess.Popen(command, stdin=cases, stdout=output, env=os.environ | variables))
    for process in processes:
        process.wait()
    lines = [(folder / f"{rank}.jsonl").read_text().splitlines() for rank in range(2)]
    return [dict(json.loads(line) for line in each if line.startswith('["')) for each in lines]


@pytest.mark.parametrize("name", CASES)
def test_the_ranks_train_the_same_with(name, ranks):
    _, settings, share = CASES[name]
    tolerance = 0.05 if settings.keys() & {"precision", "compress_gradients"} else 1e-3
    for found in (each[name] for each in ranks):
        assert found["levered"] == pytest.approx(found["plain"], rel=tolerance, abs=tolerance)
        assert min(found["shares"].values()) >= share, found["why"]
