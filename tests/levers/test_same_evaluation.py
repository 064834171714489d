"""Under graphs, an evaluation gives the script's own bits, whatever the script does between two."""

import textwrap

import pytest

from scalesweep.trainables.graphs.capture import Capture
from support.applying import DEVICES, run

LOOP = """
class Net(nn.Module):
    heat = 1.0
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(*(each for _ in range(4) for each in (nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh())))
        self.register_buffer("seen", torch.zeros(()))
    def forward(self, x):
        out = self.body(x) / self.heat
{forward}
        return out
model, X, result, kept = Net().to(device), torch.randn(12, 16, 8).to(device), [], []
optimizer = torch.optim.SGD(model.parameters(), 0)  # so that the training's rounding moves no weight
for epoch in range(4):
    late = epoch >= 2
    model.train()
    for x in X[:3]:
        model(x).square().mean().backward()
        optimizer.step()
    model.eval()
    model.load_state_dict({{name: torch.rand(each.shape) for name, each in model.state_dict().items()}})
{before}
    with {mode}:
        result += [model(x) for x in (*X, X[0, :5])]
result = [each.tolist() for each in (*result, *kept, model.seen, torch.rand(2, device=device))]
"""


def loop(forward="", before="", mode="torch.no_grad()"):
    return LOOP.format(forward=textwrap.indent(forward, " " * 8), before=textwrap.indent(before, " " * 4), mode=mode)


REPLAYED = {
    "nothing": loop(),
    "inference mode": loop(mode="torch.inference_mode()"),
    "autocast": loop(mode="torch.no_grad(), torch.autocast(device, torch.bfloat16, late)"),
    "a temperature": loop(before="model.heat = 1 + late"),
    "swapped weights": loop(before="model.body[0].weight.data = torch.rand(8, 8).to(device)"),
    "statistics that go on": loop(before="model.body[1].train()"),
    "a counter on the card": loop("self.seen += 1"),
    "noise": loop("out = out + torch.randn_like(out)"),
}
LEFT = {
    "a hook that collects": loop(before="if epoch == 2: model.register_forward_hook(lambda *a: kept.append(a[2]))"),
    "a branch on a value": loop("out = out * 2 if out.sum().item() > 0 else out"),
    "a draw on the host": loop("out = out * random.random()"),
    "a changed input": loop("if not self.training: x += 1"),
    "gradients": loop(mode="torch.enable_grad()"),
}


@pytest.fixture
def replays(monkeypatch):
    """For each, whether it was an evaluation's."""
    found, forward = [], Capture.forward
    noting = lambda capture, tensors: found.append(not capture.model().layers) or forward(capture, tensors)  # noqa: E731
    monkeypatch.setattr(Capture, "forward", noting)
    return found


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", REPLAYED | LEFT)
def test_an_evaluation_keeps_its_bits_with(name, device, replays):
    code = (REPLAYED | LEFT)[name]
    levered = run(code, {"cuda_graphs": True, "precision": "bf16"}, device)
    assert levered.result == run(code, None, device).result
    assert (sum(replays) >= 36) == (name in REPLAYED)


def test_a_replay_with_other_bits_is_never_handed_over(monkeypatch):
    forward = Capture.forward
    monkeypatch.setattr(Capture, "forward", lambda *args: tuple(each + 1e-6 for each in forward(*args)))
    assert run(loop(), {"cuda_graphs": True}).result == run(loop()).result


@pytest.mark.gpu
def test_the_script_may_capture_an_evaluation_itself():
    own = """
with torch.no_grad(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    out = model(X[0])
X[0] += 1
graph.replay()
result = out.tolist()
"""
    assert run(loop() + own, {"cuda_graphs": True}, "cuda").result == run(loop() + own, None, "cuda").result
