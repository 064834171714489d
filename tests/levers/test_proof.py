"""An audit passes what only rounds otherwise, and refuses what does not: on a fresh ResNet-50 too."""

import contextlib

import pytest
import torch
import torchvision
from torch import nn

from scalesweep.trainables.proof import portion
from scalesweep.trainables.training.model import Layer, Order
from support.applying import DEVICES, applied, run, same


def resnet(device, width=64):
    size = (4, 3, 48, 48) if device == "cpu" else (32, 3, 224, 224)
    model = torchvision.models.resnet50(num_classes=10, width_per_group=width)
    return model, model.layer3[2].conv2, lambda: torch.randn(size)


def narrow_resnet(device):
    """On a CPU it is as deep as ResNet-50, with a fifth of the weights."""
    return resnet(device, 8 if device == "cpu" else 64)


def transformer(device, dropout=0.1):
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout, batch_first=True)
    model = nn.Sequential(nn.Embedding(50, 32), nn.TransformerEncoder(layer, 2), nn.Flatten(), nn.Linear(256, 10))
    return model, model[1].layers[0].linear1, lambda: torch.randint(50, (16, 8))


def scaled(tensor, by):
    """The same value, with so many times the gradient."""
    return by * tensor + (1 - by) * tensor.detach()


def halved(part, inner, module, args):
    return scaled(inner(module, args, {}), 0.5)


def one_halved(part, inner, module, args, by=0.5):
    own = part.weight
    part._parameters["weight"] = scaled(own, by) if by else own.detach()
    try:
        return inner(module, args, {})
    finally:
        part._parameters["weight"] = own


def one_missing(part, inner, module, args):
    return one_halved(part, inner, module, args, 0)


def stale(part, inner, module, args):
    return inner(module, (part.earlier_batch,), {})


def frozen_statistics(part, inner, module, args):
    before = [(each, each.clone()) for each in module.buffers()]
    output = inner(module, args, {})
    for each, was in before:
        each.data.copy_(was)
    return output


def train(build, device, settings, fault=None, order=Order.LAYOUT, steps=3, beside=None):
    torch.manual_seed(0)
    with applied(settings, device) as training:
        model, part, batch = build(device)
        part.earlier_batch = batch().to(device)
        optimizer = torch.optim.SGD(model.to(device).parameters(), 1e-3)

        def call(known, inner, module, args, kwargs):
            known.tally.acting.add("planted")
            return fault(part, inner, module, args) if fault else inner(module, args, kwargs)

        sound = training.models.layered(beside) if beside else contextlib.nullcontext()
        with sound, training.models.layered(Layer("planted", order, call)):
            for _ in range(steps):
                x = batch().to(device)
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x), torch.arange(len(x), device=device) % 10).backward()
                optimizer.step()
    print(training.objections, training.audited)
    return training, model


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("build", [resnet, transformer])
def test_rounding_passes(build, device):
    training, _ = train(build, device, {"precision": "bf16", "channels_last": True})
    assert not training.objections and 0 < max(training.audited) < 0.2 and training.tally.steps["precision"] == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("build", [resnet, transformer])
@pytest.mark.parametrize("fault", [halved, one_halved, one_missing, stale])
def test_a_fault_beside_bf16_is_refused_and_blamed(fault, build, device):
    training, _ = train(build, device, {"precision": "bf16"}, fault, steps=2)
    assert list(training.objections) == ["planted"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fault", [halved, one_halved, one_missing, stale, frozen_statistics])
@pytest.mark.parametrize("order", [Order.GRAPHS, Order.COMPILE], ids=["graph", "compiled"])
def test_a_fault_in_a_recording_is_refused(fault, order, device):
    settings = {"precision": "bf16" if device == "cuda" else "tf32"}
    training, _ = train(narrow_resnet, device, settings, fault, order, steps=2)
    assert list(training.objections) == ["planted"]


@pytest.mark.parametrize("fault", [halved, one_halved, one_missing, stale])
def test_so_is_one_in_compiled_code_whose_yardstick_is_full_precision(fault):
    training, _ = train(lambda on: transformer(on, 0), "cpu", {"precision": "bf16"}, fault, Order.COMPILE, steps=2)
    assert list(training.objections) == ["planted"]


@pytest.mark.parametrize("fault", [None, one_halved, stale])
def test_a_graph_is_held_to_the_compiled_code_in_it_though_that_draws_other_masks(fault):
    def with_other_masks(model, inner, module, args, kwargs):
        model.tally.acting.add("compiled")
        torch.rand(1)
        return inner(module, args, kwargs)

    compiled = Layer("compiled", Order.COMPILE, with_other_masks)
    training, _ = train(transformer, "cpu", {"precision": "bf16"}, fault, Order.GRAPHS, 2, compiled)
    assert list(training.objections) == ["planted"] * bool(fault)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("more", [{}, {"cuda_graphs": True}], ids=["alone", "under graphs"])
def test_compiled_code_may_round_less_than_the_call_that_it_stands_for(more, device):
    """cuDNN adds a bias to results that are already rounded. That shifts their mean, of which VGG keeps an average."""
    code = """
        class Biased(nn.Linear):
            def forward(self, x):
                h = F.linear(x, self.weight)
                return h + self.bias.to(h.dtype)
        model = nn.Sequential(Biased(8, 64), nn.BatchNorm1d(64, momentum=0.9), nn.Linear(64, 4)).to(device)
        optimizer, x = torch.optim.SGD(model.parameters(), 1e-3), torch.randn(4096, 8, device=device)
        for step in range(4):
            with torch.autocast(device, torch.bfloat16):
                loss = F.cross_entropy(model(x + 0.002 * step), x[:, :4].argmax(1))
            optimizer.zero_grad(), loss.backward(), optimizer.step()
            model[1].running_mean.copy_(F.linear(x.mean(0), model[0].weight, model[0].bias).detach())
    """
    levered = run(code, {"compile": True} | more, device)
    assert not levered.training.tally.reasons and all(levered.share(axis) >= 0.5 for axis in ("compile", *more))


@pytest.mark.parametrize("device", DEVICES)
def test_no_step_is_taken_with_a_fault_and_an_audit_leaves_no_trace(device):
    (_, refused), (_, plain) = (
        train(transformer, device, {"channels_last": True}, halved),
        train(transformer, device, {}),
    )
    torch.testing.assert_close(refused.state_dict(), plain.state_dict(), rtol=0, atol=1e-6)


def test_a_recording_that_keeps_its_first_batch_is_refused():
    kept = []
    frozen = lambda part, inner, module, args: inner(module, kept.append(args) or kept[0], {})  # noqa: E731
    assert list(train(transformer, "cpu", {"precision": "tf32"}, frozen, Order.GRAPHS, steps=2)[0].objections) == [
        "planted"
    ]


def test_a_fault_that_begins_later_is_found_by_a_later_audit():
    calls = iter(range(10**6))

    def small(device):
        model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 10))
        return model, model[0], lambda: torch.randn(10, 4)

    def later(part, inner, module, args):
        return scaled(inner(module, args, {}), 0.5 if next(calls) > 100 else 1)

    assert list(train(small, "cpu", {"channels_last": True}, later, steps=300)[0].objections) == ["planted"]


ALIKE = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.last = (nn.Linear(64, 64) for _ in range(4))
    def forward(self, x):
        parts = (each(x)[:, None] for each in (self.query, self.key, self.value))
        return self.last(F.scaled_dot_product_attention(*parts))
model = Net().to(device)
optimizer = torch.optim.SGD(model.parameters(), 0)
for step in range(3):
    model((torch.randn(4, 1, 64) + torch.randn(4, 50, 64) * SPREAD).to(device))[:, :, 0].square().mean().backward()
    optimizer.step()
"""


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("spread", [0.05, 0.1, 0.2])
def test_the_rounding_inside_attention_is_rounding_too(spread, device):
    assert not run(ALIKE.replace("SPREAD", str(spread)), {"precision": "bf16"}, device).why("precision")


SELF_COMPILED = """
model = torch.compile(nn.Sequential(nn.Linear(8, 64), nn.Dropout(0.5), nn.Linear(64, 1)).to(device))
optimizer, result = torch.optim.SGD(model.parameters(), 0.01), []
for step in range(12):
    optimizer.zero_grad()
    (loss := model(torch.randn(16, 8).to(device)).square().mean()).backward()
    optimizer.step()
    result.append(loss.item())
"""


@pytest.mark.gpu
def test_graphs_are_held_to_the_dropout_of_a_model_that_the_script_has_compiled():
    assert same(SELF_COMPILED, {"cuda_graphs": True}, "cuda").share("cuda_graphs") > 0.5


@pytest.fixture
def large(monkeypatch):
    """Every call counts as large. Gives the rows of the calls that a planted layer saw backward passes of."""
    monkeypatch.setattr(portion, "_BYTES", 2**12)
    return []


def noting(rows):
    def call(part, inner, module, args):
        output = inner(module, args, {})
        output.register_hook(lambda gradient: rows.append(len(gradient)))
        return output

    return call


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("build", [narrow_resnet, transformer])
def test_the_gradients_of_a_large_call_are_compared_on_a_few_samples(build, device, large):
    training, _ = train(build, device, {"precision": "bf16", "channels_last": True}, noting(large), steps=2)
    assert not training.objections and training.audited and set(large) == {2}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fault", [halved, one_halved, one_missing, frozen_statistics])
def test_those_still_show_a_fault(fault, device, large):
    assert list(train(narrow_resnet, device, {"precision": "bf16"}, fault, steps=2)[0].objections) == ["planted"]


def test_the_outputs_of_all_its_samples_are_compared(large):
    def last_row_lost(part, inner, module, args):
        return inner(module, args, {}) * (torch.arange(len(args[0])) < 12)[:, None]

    assert list(train(transformer, "cpu", {"precision": "bf16"}, last_row_lost, steps=2)[0].objections) == ["planted"]


class Neighbours(nn.Module):
    """The rows of its input are the nodes of one graph, which it holds."""

    def __init__(self, gather):
        super().__init__()
        self.first, self.last, self.gather = nn.Linear(8, 64), nn.Linear(64, 10), gather
        self.register_buffer("other", torch.arange(40).flip(0))

    def forward(self, x):
        return self.last(self.gather(self.first(x).relu(), self.other[: len(x)]))


UNCUT = {
    "indexed": lambda x, other: x[other],
    "selected": lambda x, other: x.index_select(0, other),
    "added": lambda x, other: torch.zeros_like(x).index_add(0, other, x),
    "looked up": lambda x, other: nn.functional.embedding(other, x),
    "of a fixed size": lambda x, other: x.view(40, 64),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", UNCUT)
def test_a_call_that_needs_all_its_rows_is_audited_whole(name, device, large):
    def build(device):
        model = Neighbours(UNCUT[name])
        return model, model.first, lambda: torch.randn(40, 8)

    training, _ = train(build, device, {"precision": "bf16"}, noting(large), steps=2)
    assert not training.objections and set(large) == {40}


def test_a_lookup_beyond_the_rows_never_reaches_the_device():
    with pytest.raises(IndexError), portion.Bounds():
        torch.empty(2, 3, device="meta").index_select(0, torch.tensor([5]))  # which would not raise by itself


def test_samples_that_the_loss_ignores_prove_nothing(large):
    def build(device):
        model = Neighbours(lambda x, other: x)
        model.register_forward_hook(lambda _, __, output: output.where(model.other[: len(output), None] < 20, 0))
        return model, model.first, lambda: torch.randn(40, 8)

    assert list(train(build, "cpu", {"precision": "bf16"}, halved, steps=2)[0].objections) == ["planted"]


def test_cudnn_searches_no_shape_of_a_portion_under_its_own_lever_either():
    with applied({"cudnn_benchmark": True}):
        with portion.without_search():
            assert not torch.backends.cudnn.benchmark
        assert torch.backends.cudnn.benchmark
