"""What a script does to its model, at any step, it does under the levers too. And they go on acting where they can."""

import textwrap

import pytest
import torch

from scalesweep.trainables.graphs import updates
from support.applying import DEVICES, run, same

LOOP = """
torch.backends.cudnn.allow_tf32 = False
class Net(nn.Module):
    gain = 1.0
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.drop = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.1)
        self.last, self.spare = nn.Linear(16, 2), nn.Linear(16, 2)
    def forward(self, x):
        h = self.drop(self.norm(self.first(x)).tanh())
        out = self.last(h)
{forward}
        return out
model, extra, result = Net().to(device), [], []
X = torch.randn(60, 16, 8).to(device)
{setup}
optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=0.01)
for step, x in enumerate(X):
    late = step >= 30
{before}
    out = model(x)
    loss = {loss}
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    result.append(loss.item())
result += [each.float().sum().item() for each in model.state_dict().values()] + [float(each) for each in extra]
"""


def loop(forward="", setup="", before="", loss="(out - x[:, :2]).square().mean()"):
    return LOOP.format(
        forward=textwrap.indent(forward, " " * 8), setup=setup, before=textwrap.indent(before, " " * 4), loss=loss
    )


NO_DROPOUT = "model.drop.p = 0"  # on a card, its masks depend on the precision
WRITE = "out[0].mul_(1 + late).square().mean() + out[1].square().mean()"
FOLLOWED = {
    "a global": loop("out = out * SCALE", "SCALE = 1", "SCALE = 1 + late"),
    "a class attribute": loop("out = out * self.gain", before="Net.gain = 1 + late"),
    "a nested dict": loop(
        "out = out * cfg['a'][0].by", "class C: by = 1\ncfg = {'a': [C()]}", "cfg['a'][0].by = 1 + late"
    ),
    "a closure": loop(
        "out = get(out)",
        "def make(by=1):\n    def put(to):\n        nonlocal by\n        by = to\n"
        "    return (lambda x: x * by), put\nget, put = make()",
        "put(1 + late)",
    ),
    "a computed name": loop("out = out * getattr(self, 'k%d' % 1)", "model.k1 = 1", "model.k1 = 1 + late"),
    "an array": loop("out = out * float(table[1])", "table = np.ones(3)", "table[1] = 1 + late"),
    "a scalar on the host": loop("out = out * by", "by = torch.tensor(1.0)", "by.data.fill_(1 + late)"),
    "a tensor written in place": loop("out = out * by", "by = torch.ones(2, device=device)", "by += 0.01"),
    "a variable": loop("out = out * int(os.environ['BY'])", "import os", "os.environ['BY'] = str(1 + late)"),
    "new data for a weight": loop(before="if step == 30: model.last.weight.data = model.last.weight.data * 0.5"),
    "a frozen layer": loop(before="model.first.requires_grad_(not late)"),
    "a dropout rate": loop(before="model.drop.p = 0.5 if late else 0.1"),
    "frozen statistics": loop(before="model.norm.train(not late)"),
    "a replaced method": loop(before="if step == 30: model.drop.forward = lambda x: 2 * x"),
    "a parametrization": loop(before="if step == 30: nn.utils.parametrizations.spectral_norm(model.first)"),
    "a hook on all modules": loop(
        before="if step == 30: hook = nn.modules.module.register_module_forward_hook(lambda m, i, o: 0.9 * o)"
    )
    + "hook.remove()",
    "a hook on a gradient": loop(
        before="if step == 30: model.first.weight.register_hook(lambda g: extra.append(1) or g / 2)"
    ),
    "a kept activation": loop("self.kept = h", loss="out.square().mean() + late * model.kept.abs().mean()"),
    "an unused output": loop("out = out, self.spare(h)", loss="sum(each.square().mean() for each in out[: 1 + late])"),
    "a wrapper that is made at each step": loop().replace("model(x)", "nn.Sequential(model, nn.Tanh())(x)"),
    "two calls": loop(loss="(out - model(x + 1)).square().mean()"),
    "a short batch": loop(before="x = x[: 16 - 5 * (step % 7 == 6)]"),
    "a number beside the settings": loop("out = out * self.gain", before="model.step = step"),
    "a weak reference": loop(
        "out = out * ref().by", "import weakref\nclass C: by = 1\nc = C()\nref = weakref.ref(c)", "c.by = 1 + late"
    ),
    "a module that it imports": loop(
        "import late_settings\nout = out * late_settings.by",
        "import sys, types\nsys.modules['late_settings'] = own = types.ModuleType('late_settings')\n"
        "own.__file__ = __file__",
        "own.by = 1 + late",
    ),
    "a default argument": loop("out = f(out)", "def f(x, by=1): return x * by", "f.__defaults__ = (1 + late,)"),
    "a layer's class": loop(
        setup="class Twice(nn.Linear):\n    def forward(self, x): return 2 * super().forward(x)",
        before="if step == 30: model.last.__class__ = Twice",
    ),
    "one of torch's methods": loop(before="if step == 30: own, nn.Dropout.forward = nn.Dropout.forward, lambda _, x: x")
    + "nn.Dropout.forward = own",
    "one of torch's functions": loop(before="if step == 30: own, F.dropout = F.dropout, lambda x, *_: 2 * x")
    + "F.dropout = own",
    "a tensor cut short": loop(
        "out = out * by.mean()", "by = torch.tensor([1.0, 1, 5], device=device)", "if step == 30: by.data = by.data[:2]"
    ),
    "a number's type": loop("out = out * (1 + (self.gain is True))", before="model.gain = late or 1"),
    "the order of a dict": loop(
        "for f in fs.values(): out = f(out)",
        "fs = dict(a=torch.exp, b=torch.sin)",
        "if step == 30: fs['a'] = fs.pop('a')",
    ),
    "the order of an OrderedDict": loop(
        "for f in fs.values(): out = f(out)",
        "import collections\nfs = collections.OrderedDict(a=torch.exp, b=torch.sin)",
        "if step == 30: fs.move_to_end('a')",
    ),
    "a change between the two passes": loop(
        "h.register_hook(lambda g: g * by[0])",
        "by = [1]",
        "by[0] = 1",
        "by.__setitem__(0, 1 + late) or out.square().mean()",
    ),
    "a write to an output that has a view": loop("out = out, out[:, :1]", loss=WRITE),
    "a write to an output that comes twice": loop("out = out, out", loss=WRITE),
    "a write to an output that is kept detached": loop("out = out, out.detach()", loss=WRITE),
    "halves of one output": loop("out = *out.chunk(2, 1), h", loss="sum(each.square().mean() for each in out)"),
    "its input and a weight as outputs": loop(
        "out = out, x, self.last.bias, x[1:]",
        loss="sum(each.square().mean() for each in out) + (out[1] is x) + (out[2] is model.last.bias)",
    ),
    "an error that the script catches": loop(
        "if self.stops: raise StopIteration",
        "import contextlib\nmodel.stops = False\n"
        "def call(x):\n    with contextlib.suppress(StopIteration): return model(x)\n"
        "    return x[:, :2] * model.last.bias",
        "model.stops = step in (31, 40)",
    ).replace("out = model(x)", "out = call(x)"),
}
LEFT = {
    "a counter": (loop("if self.on: extra.append(1)", before="model.on = late"), "in Python at each call"),
    "a recurrent state": (
        loop(
            "if self.on:\n    out = out + self.h\n    self.h = out.detach()",
            "model.h = torch.zeros(2, device=device)",
            "model.on = late",
        ),
        "left there itself",
    ),
    "a wait": (loop("if self.on: out = out / out.abs().max().item()", before="model.on = late"), "waits for the card"),
    "a draw on the host": (loop("if self.on: out = out * random.random()", before="model.on = late"), "random numbers"),
    "its own generator": (
        loop("if self.on: out = out * rng.random()", "rng = np.random.default_rng(0)", "model.on = late"),
        "keeps changing",
    ),
    "a print": (loop("if self.on: print('here')", before="model.on = late"), "`print`"),
    "a file": (
        loop(
            "if self.on: out = out * int(Path('by').read_text())",
            before="model.on = late\nPath('by').write_text(str(step % 2))",
        ),
        "`read_text`",
    ),
    "an iterator": (
        loop(
            "out = self.scale(out)",
            "gains = itertools.count(1, 0.01)\ndef rising(x): return x * next(gains)",
            "model.scale = rising if late else torch.clone",
        ),
        "iterator",
    ),
    "a gradient that it keeps": (
        loop(
            "self.h = h\nif self.on: h.retain_grad()",
            before="model.on = late\nif step > 30: extra.append(model.h.grad.sum())",
        ),
        "keeps the gradient",
    ),
    "an input changed in place": (
        loop("if self.on: x[0] = 0", before="model.on = late").replace("self.first(x)", "self.first(x + 0)"),
        "in place",
    ),
    "a list that it fills": (
        loop("if self.on: kept.append(h)", before="model.on, kept = late, []", loss="out.square().mean() + len(kept)")
        .replace("def forward(self, x)", "def forward(self, x, kept)")
        .replace("model(x)", "model(x, kept)"),
        "in place",
    ),
    "a weight from elsewhere": (
        loop("if self.on: out = out * by", "by = torch.ones(2, device=device, requires_grad=True)", "model.on = late")
        + "result.append(by.grad.sum().item())",
        "not among its parameters",
    ),
    "a rate that keeps changing": (
        loop("out = out * self.gain", before="model.gain = 1 + late * step / 60"),
        "keeps changing",
    ),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", FOLLOWED)
def test_graphs_follow(name, device):
    levered = same(FOLLOWED[name], {"cuda_graphs": True}, device)
    assert levered.share("cuda_graphs") > 0.75, levered.why("cuda_graphs")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", LEFT)
def test_graphs_step_aside_for(name, device):
    levered = same(LEFT[name][0], {"cuda_graphs": True}, device)
    assert 0.35 < levered.share("cuda_graphs") <= 0.5 and LEFT[name][1] in levered.why("cuda_graphs")


@pytest.mark.gpu
def test_a_capture_that_fails_halfway_leaves_the_training_and_its_random_numbers_sound():
    code = loop("if torch.cuda.is_current_stream_capturing(): torch.cuda.synchronize()")
    assert same(code, {"cuda_graphs": True}, "cuda").share("cuda_graphs") == 0


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("settings", [{"cuda_graphs": True}, {"compile": True}], ids=["graphs", "compile"])
def test_a_gradient_penalty_that_begins_later(settings, device):
    penalty = "torch.autograd.grad(out.sum(), x, create_graph=True)[0].square().sum() if late else 0"
    code = loop(before="x = x.clone().requires_grad_()", loss=f"out.square().mean() + 0.1 * ({penalty})")
    assert same(code, settings, device, 5e-3).share(*settings) > 0.4


PENALTY = (
    "(out - 1).square().mean() + (torch.autograd.grad(out.sum(), x, create_graph=True)[0].square().sum() if {} else 0)"
)
LENT = "lent = {name: (2 * each.detach()).requires_grad_() for name, each in model.named_parameters()}"
PENALISED = {
    "after a new optimizer": loop(loss=PENALTY.format("late")).replace(
        "    out = model(x)", "    if step == 30: torch.optim.SGD(model.parameters())\n    out = model(x)"
    ),
    "after a change of mode": loop(loss=PENALTY.format("late")).replace("model(x)", "model.train()(x); model.eval()"),
    "of a Jacobian": loop(
        loss="out.square().mean() + late * torch.autograd.grad("
        "out, x, torch.ones(3, 16, 2).to(device), retain_graph=True, is_grads_batched=True)[0].square().sum()"
    ),
    "of lent weights": loop(setup=LENT, loss=PENALTY.format("late")).replace(
        "model(x)", "torch.func.functional_call(model, lent, x)"
    ),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "axis"), [*((name, "cuda_graphs") for name in PENALISED), ("of a Jacobian", "compile")]
)
def test_a_penalty_is_that_of_the_call_as_it_was_made(name, axis, device):
    code = PENALISED[name].replace("late = step >= 30", "late, x = step >= 30, x.clone().requires_grad_()")
    assert same(code + "result = result[:33]", {axis: True}, device, 5e-3).share(axis) > 0.4


HALVING = """
class Halving(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {}) / 2 if function is linear else function(*args, **kwargs or {})
linear = F.linear
"""
AROUND = {
    "a function mode": (HALVING, "Halving()"),
    "cached weights": ("nn.utils.parametrizations.weight_norm(model.first)", "nn.utils.parametrize.cached()"),
    "compressed activations": (
        "",
        "torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().float().round().to(x), lambda x: x)",
    ),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", AROUND)
def test_what_the_script_puts_around_a_call_is_not_replayed_away(name, device):
    setup, context = AROUND[name]
    call = f"with {context} if late else __import__('contextlib').nullcontext(): out = model(x) + model(-x)"
    assert same(loop(setup=setup).replace("out = model(x)", call), {"cuda_graphs": True}, device).share("cuda_graphs")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["bf16", "tf32"])
def test_a_physics_loss_keeps_the_scripts_precision_and_another_model_does_not(precision, device):
    code = """
        model, other = (nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1)).to(device) for _ in range(2))
        optimizer = torch.optim.Adam([*model.parameters(), *other.parameters()], 3e-3)
        for step in range(100):
            x = torch.rand(64, 1).to(device).requires_grad_()
            (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            optimizer.zero_grad()
            ((slope - x.cos()).square().mean() + (other(x) - torch.randn_like(x)).square().mean()).backward()
            optimizer.step()
        result = model[0].weight.flatten().tolist()
        """
    levered = same(code, {"precision": precision}, device, 1e-5)
    assert "derivatives" in levered.why("precision") and levered.share("precision") > 0.9


OF_AN_ACTIVATION = {
    "hook": "late and out[1].register_hook(lambda g: extra.append(g.abs().sum()) or 3 * g) and 0",
    "retained": "(late and out[1].retain_grad()) or 0",
    "asked for": "late and torch.autograd.grad(out[0].sum(), out[1], retain_graph=True)[0].abs().mean()",
    "penalised": "late and torch.autograd.grad(out[0].sum(), out[1], create_graph=True)[0].square().mean()",
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("levers", ["cuda_graphs", "compile", "bf16", "bf16 cuda_graphs", "fp16"])
@pytest.mark.parametrize("name", OF_AN_ACTIVATION)
def test_the_gradient_of_an_activation_that_the_model_returns_is_whole(name, levers, device):
    settings = dict(("precision", each) if "16" in each else (each, True) for each in levers.split())
    code = loop(
        "out = out, h",
        NO_DROPOUT,
        f"if step > 30 and {name == 'retained'}: extra.append(out[1].grad.abs().sum())",
        f"out[0].square().mean() + 0.1 * out[1].square().mean() + ({OF_AN_ACTIVATION[name]})",
    )
    levered = same(code, settings, device, 0.05 if "16" in levers else 2e-3)
    assert all(levered.share(axis) > 0.4 for axis in settings)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "reader",
    [
        "model.last.register_full_backward_hook(lambda m, i, o: extra.append(o[0].abs().sum()))",
        "model.last.weight.register_post_accumulate_grad_hook(lambda w: extra.append(w.grad.abs().sum()))",
    ],
    ids=["module", "weight"],
)
def test_no_hook_sees_a_scaled_gradient(reader, device):
    code = loop(setup=NO_DROPOUT, before=f"if step == 30: {reader}")
    assert same(code, {"precision": "fp16"}, device, 0.03).share("precision") > 0.4


@pytest.mark.parametrize("device", DEVICES)
def test_gradients_that_the_script_takes_itself_do_not_underflow(device):
    taken = "extra.append(1e6 * torch.autograd.grad(1e-6 * loss, model.first.weight, retain_graph=True)[0].abs().sum())"
    code = loop(setup=NO_DROPOUT).replace("    loss.backward()", f"    if late: {taken}\n    loss.backward()")
    assert same(code, {"precision": "fp16"}, device, 0.03).share("precision") > 0.4


RECURRENT = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm, self.last = nn.Linear(4, 16), nn.LSTM(16, 16, 2, dropout={dropout}), nn.Linear(16, 4)
    def forward(self, x):
        out, state = self.lstm(self.embed(x))
        return self.last(out), state
model, X = Net().to(device), 0.002 * torch.randn(32, 64, 4).to(device)
optimizer = torch.optim.Adam(model.parameters(), 3e-3)
for step in range(60):
    torch.manual_seed(step)
    optimizer.zero_grad()
    loss = F.mse_loss(model(X if step % 10 else X[:5])[0][:5], X[:5] / 2)
    loss.backward()
    optimizer.step()
result = [(model.lstm.weight_hh_l0.grad != 0).float().mean().item(), loss.item() < 1e-3]
"""


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dropout", [0, 0.3])
def test_a_recurrent_layer_keeps_its_small_gradients_under_bf16_and_graphs(dropout, device):
    levered = same(RECURRENT.format(dropout=dropout), {"precision": "bf16", "cuda_graphs": True}, device)
    assert levered.share("precision") > 0.8 and levered.share("cuda_graphs") > 0.7, levered.training.tally.reasons


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_is_for_training_calls_alone(precision, device):
    code = """
        seen = {}
        class Net(nn.Sequential):
            def forward(self, x, name):
                h = self[0](x)
                with torch.autocast(device, enabled=False):
                    exact = (h @ self[1].weight).cumsum(1)
                seen[name] = h.dtype, exact.dtype
                return self[2](self[1](exact.tanh()))
        model, x = Net(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 1)).to(device), torch.randn(256, 8).to(device)
        optimizer, use_amp = torch.optim.SGD(model.parameters(), 0.01), False
        for step in range(20):
            model.train()
            with torch.autocast(device, enabled=use_amp):
                out = model(x, "training")
            with torch.autocast(device, enabled=False):
                other = model(x, "turned off")
            optimizer.zero_grad()
            (out - x[:, :1]).square().add(other.square()).mean().backward()
            norm = model[0].weight.grad.norm().item()
            optimizer.step()
            model(x, "forgotten")
            with torch.no_grad():
                model(x, "without gradients")
            torch.autograd.grad(model.eval()(x.requires_grad_(), "attacked").sum(), x)
        result = [norm, len(out.unique()) > 250]
        """
    levered = same(code, {"precision": precision}, device, 0.03)
    half = {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    assert levered.variables["seen"].pop("training") == (half, torch.float32)
    assert set(levered.variables["seen"].values()) == {(torch.float32, torch.float32)}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("trained", ["loss", "loss + 1e-9 * model(x[:8]).mean()"])
def test_bf16_steps_aside_once_it_would_limit_a_regression(trained, device):
    code = """
        x = torch.rand(512, 4, device=device)
        y = 300 + x.sum(1, keepdim=True)
        model = nn.Sequential(nn.Linear(4, 16), nn.Linear(16, 1)).to(device)
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2000)
        for step in range(2000):
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), y)
            (TRAINED).backward()
            optimizer.step()
            schedule.step()
        result = [loss.item() ** 0.5]
        """
    levered = same(code.replace("TRAINED", trained), {"precision": "bf16"}, device, 0.02)
    assert "resolution" in levered.why("precision") or "off by" in levered.why("precision")
    assert levered.share("precision") > 0


BESIDE = {
    "a learned weight": "F.cross_entropy(out[:, 1:], labels) + (out[:, 0] - y).square().mean() * s.exp() - s + 30",
    "other units": "F.cross_entropy(out[:, 1:], labels) + 0.001 * F.l1_loss(100 * y - 7, 100 * out[:, 0] - 7)",
    "a logarithm": "F.cross_entropy(out[:, 1:], labels) + 0.1 * F.l1_loss(y.log(), out[:, 0].abs().add(1e-3).log())",
    "a small weight": "F.cross_entropy(out[:, 1:], labels) + 0.1 * F.l1_loss(y, out[:, 0])",
    "a shared scale": "F.cross_entropy((z := 3 * out)[:, 1:] / 3, labels) + 0.03 * F.l1_loss(3 * y, z[:, 0])",
    "a shared curve": "F.cross_entropy((z := (out.exp() + out).split([1, 8], 1))[1].tanh(), labels)"
    " + 0.1 * F.l1_loss(y, z[0][:, 0].abs().log())",
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "noise"), [*((each, 0) for each in BESIDE), ("a learned weight", 1), ("a shared scale", 1)]
)
def test_or_a_regression_whose_error_hides_beside(name, noise, device):
    code = f"""
        model = nn.Sequential(nn.Linear(4, 32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 9)).to(device)
        optimizer = torch.optim.Adam([*model.parameters(), s := torch.zeros((), device=device).requires_grad_()], 0.01)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1500)
        for x in torch.rand(1500, 256, 4).to(device):
            y, labels = 3 + x.sum(1) + {noise} * torch.randn(256).to(device), torch.randint(8, (256,)).to(device)
            out = model(x)
            optimizer.zero_grad()
            ({BESIDE[name]}).backward()
            optimizer.step()
            schedule.step()
        result = [(out[:, 0] - y).std().item()]
        """
    levered = run(code, {"precision": "bf16"}, device)
    assert ("resolution" in levered.why("precision")) != noise and levered.share("precision") > 0.02
    assert levered.result[0] < 1.15 * run(code, None, device).result[0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "shared",
    [
        "out.sigmoid() * scale",
        "Counted.apply(out)",
        "checkpoint(lambda out: out.sin()[:, [2, 0, 1]], out, use_reentrant=False)",
        "(z := out.exp() + 0)[:, 0].mul_(2)[:, None] + z.double()",
    ],
)
def test_following_a_regression_leaves_the_scripts_own_backward_pass_as_it_is(shared, device):
    code = f"""
        from torch.utils.checkpoint import checkpoint
        class Counted(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x * 2)
            backward = staticmethod(lambda context, gradient: result.append(0) or gradient * 2)
        model, result = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 3)).to(device), []
        optimizer = torch.optim.SGD([*model.parameters(), scale := torch.ones(3, device=device).requires_grad_()], 0.01)
        for x in torch.rand(6, 64, 4).to(device):
            out = model(x)
            (shared := {shared}).register_hook(lambda gradient: result.append(gradient.norm().item()))
            optimizer.zero_grad()
            ((shared[:, 0] - 5).square().mean() + (shared[:, 1:] - 3).abs().mean()).backward()
            optimizer.step()
            result += [model[0].weight.grad.norm().item(), 0 if scale.grad is None else scale.grad.norm().item()]
        """
    assert same(code, {"precision": "bf16"}, device, 0.02).share("precision") > 0


@pytest.mark.parametrize("device", DEVICES)
def test_or_a_likelihood_that_has_gone_below_zero(device):
    code = """
        model = nn.Sequential(nn.Linear(4, 32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 2)).to(device)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3000)
        for x in torch.rand(3000, 256, 4).to(device):
            mean, spread = model(x).T
            loss = (((mean - 30 - x.sum(1)) / spread.exp()).square() / 2 + spread).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        """
    levered = run(code, {"precision": "bf16"}, device)
    assert "resolution" in levered.why("precision") and levered.share("precision") > 0.2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["bf16", "tf32"])
def test_and_before_lbfgs_takes_over_whose_search_it_would_stall(precision, device):
    code = """
        x = torch.rand(512, 2).to(device)
        y = torch.sin(4 * x.sum(1, keepdim=True)) + 0.05 * torch.randn(512, 1).to(device)
        model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)).to(device)
        def closure():
            model.zero_grad()
            (loss := F.mse_loss(model(x), y)).backward()
            return loss
        adam = torch.optim.Adam(model.parameters(), 0.003)
        for step in range(100):
            adam.step(closure)
        torch.optim.LBFGS(model.parameters(), max_iter=200, line_search_fn="strong_wolfe").step(closure)
        result = [1000 * closure().item()]
        """
    levered = same(code, {"precision": precision}, device, 0.1)
    assert "L-BFGS" in levered.why("precision") and levered.share("precision") > 0.9


@pytest.mark.parametrize("device", DEVICES)
def test_a_hook_that_comes_later_gets_the_scripts_own_precision(device):
    hook = "if step == 30: model.first.register_forward_hook(lambda m, i, o: kept.append(o.detach()))"
    code = loop(setup="kept = []", before=hook) + "result = [len([each.cpu().numpy() for each in kept])]"
    assert 0.4 < same(code, {"precision": "bf16"}, device).share("precision") <= 0.5


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_part_takes_bf16_and_no_graph(reentrant, device):
    part = f"h = checkpoint(lambda h: self.drop(self.middle(h)), h, use_reentrant={reentrant})\nout = self.last(h)"
    code = loop(part, "from torch.utils.checkpoint import checkpoint\nmodel.middle = nn.Linear(16, 16).to(device)")
    levered = same(code + "result = [sum(result[40:60])]", {"precision": "bf16", "cuda_graphs": True}, device, 0.1)
    assert levered.share("precision") > 0.9 and "`checkpoint`" in levered.why("cuda_graphs")


def test_transformers_models_take_the_levers():
    code = """
        import transformers as hf
        sizes = dict(vocab_size=50, num_hidden_layers=1, hidden_size=16, num_attention_heads=2)
        model = {}.train()
        optimizer, result = torch.optim.AdamW(model.parameters(), 1e-3), []
        for tokens in torch.randint(50, (30, 4, 8)):
            optimizer.zero_grad()
            (loss := model(input_ids=tokens, labels=tokens).loss).backward()
            optimizer.step()
            result.append(loss.item())
        """
    settings = {"precision": "bf16", "cuda_graphs": True}
    bert = same(code.format("hf.BertForMaskedLM(hf.BertConfig(**sizes))"), settings, "cpu", 0.01)
    gpt = same(code.format("hf.GPT2LMHeadModel(hf.GPT2Config(**sizes))"), settings, "cpu", 0.01)  # it returns a cache
    assert min(bert.share("precision"), bert.share("cuda_graphs"), gpt.share("precision")) > 0.9


def test_tf32_is_for_training_calls_alone():
    code = loop("seen.add((self.training, torch.backends.cuda.matmul.allow_tf32))", "seen = set()") + "model.eval()(x)"
    assert run(code, {"precision": "tf32"}).variables["seen"] == {(True, False), (True, True), (False, False)}
    assert not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("flat", ["h.view(len(h), -1)", "h.flatten(1)", "torch.flatten(h, 1)", "h.contiguous()"])
def test_a_write_through_a_view_of_an_activation_arrives(flat, device):
    code = f"""
        torch.backends.cudnn.allow_tf32 = False
        class Net(nn.Sequential):
            def forward(self, x):
                h = self[0](x) + 1
                if x.size(0) == 7:
                    {flat}[:, :2] = 0
                return self[1](h)
        model, result = Net(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3)).to(device), []
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        for step in range(20):
            optimizer.zero_grad()
            out = model(torch.randn(8 - (step > 9), 3, 6, 6).to(device))
            out.view(-1).square().mean().backward()
            optimizer.step()
            result.append(out.view(-1)[3].item())
        """
    assert same(code, {"channels_last": True}, device).share("channels_last") > 0.8


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["Adam", "AdamW", "SGD", "Adagrad"])
def test_a_fused_optimizer_leaves_the_scripts_own_state(kind, device):
    code = loop(
        before="if step == 20: saved = copy.deepcopy(optimizer.state_dict())\n"
        "if step == 40: optimizer.load_state_dict(saved)"
    )
    if kind != "SGD":
        code = code.replace("SGD(model.parameters(), 0.05, 0.9", f"{kind}(model.parameters(), 0.01, eps=1e-4")
    plain, fused = run(code, None, device), same(code, {"fused_optimizer": True}, device, 5e-3)
    theirs, ours = (each.variables["optimizer"].state_dict() for each in (plain, fused))
    assert ours["param_groups"] == theirs["param_groups"]
    torch.testing.assert_close(ours["state"], theirs["state"], rtol=0.02, atol=1e-3)
    assert fused.share("fused_optimizer") > 0.9 or (kind, device) == ("Adagrad", "cuda")  # which torch 2.11 lacks


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "made", ["Adadelta(weights, 0.5", "RMSprop(weights, 1e-3, eps=1e-3, momentum=0.5, centered=True"]
)
def test_a_replayed_update_follows_the_rate_the_options_and_a_rollback(monkeypatch, made, device):
    replays, find = [], updates.Updates._find
    monkeypatch.setattr(updates.Updates, "_find", lambda *given: replays.append(find(*given)) or replays[-1])
    code = loop(
        before="optimizer.param_groups[0]['lr'] *= 0.98\n"
        "if step == 10: saved = copy.deepcopy(optimizer.state_dict())\n"
        "if step == 20: optimizer.load_state_dict(saved)\n"
        "if step == 30: optimizer.state[model.first.weight]['square_avg'].add_(1)\n"
        "if step == 50: optimizer.param_groups[0]['eps'] = 0.1"
    ).replace("SGD(model.parameters(), 0.05, 0.9", made.replace("weights", "model.parameters()"))
    plain, replayed = run(code, None, device), same(code, {"cuda_graphs": True}, device)
    theirs, ours = (each.variables["optimizer"].state_dict() for each in (plain, replayed))
    assert ours["param_groups"] == theirs["param_groups"]
    torch.testing.assert_close(ours["state"], theirs["state"], rtol=0.01, atol=1e-4)
    assert [at for at, each in enumerate(replays) if each] == [*range(2, 20), *range(22, 50)]


def test_a_gradient_in_another_layout_is_not_fused():
    turned = (
        "model.first.weight.grad = model.first.weight.grad.t().contiguous().t() if late else model.first.weight.grad"
    )
    code = loop().replace("    optimizer.step()", f"    {turned}\n    optimizer.step()")
    assert same(code, {"fused_optimizer": True}, "cpu").share("fused_optimizer") == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(("period", "is_captured"), [(4, True), (20, False)])
def test_a_rare_shape_is_not_worth_a_capture(period, is_captured):
    code = f"""
        model, result = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), []
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(1, 201):
            optimizer.zero_grad()
            (loss := model(torch.rand(8 if step % {period} else 3, 4)).square().mean()).backward()
            optimizer.step()
            result.append(loss.item())
        """
    assert (same(code, {"cuda_graphs": True}, "cpu").share("cuda_graphs") > 0.95) == is_captured


@pytest.mark.parametrize("device", DEVICES)
def test_each_fold_gets_the_levers_and_its_model_is_freed(device):
    code = """
        import gc, weakref
        gc.collect(), gc.disable()
        alive = []
        for fold in range(3):
            model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)).to(device)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            alive.append(weakref.ref(model))
            for step in range(40):
                model(torch.ones(2, 4, device=device)).sum().tanh().backward()
                optimizer.step()
        result = [each() is not None for each in alive]
        gc.enable()
        """
    assert same(code, {"cuda_graphs": True}, device).share("cuda_graphs") > 0.85


@pytest.mark.parametrize("device", DEVICES)
def test_copies_and_exports_of_a_model_are_plain(device):
    exports = """
twin = copy.deepcopy(model).eval()
nn.init.zeros_(twin.last.weight), nn.init.zeros_(twin.last.bias)
torch.save(model.state_dict(), "weights.pt")
scripted = torch.jit.script(nn.Sequential(model.first, model.last.requires_grad_()))
exported = torch.export.export(model.eval(), (x,))
result = [twin(x).abs().sum().item(), "bfloat16" in str(exported), "bfloat16" in str(scripted.inlined_graph)]
result += [each.is_contiguous() and each.element_size() for each in torch.load("weights.pt").values()]
"""
    settings = {"precision": "bf16", "cuda_graphs": True, "channels_last": True, "fused_optimizer": True}
    assert same(loop() + exports, settings, device).share("cuda_graphs") > 0.9


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{"precision": "bf16"}, {"cuda_graphs": True}])
def test_data_parallels_replicas_use_their_own_weights(settings):
    code = loop(
        "seen.add((id(self) == id(bare), h.dtype))", "bare, seen = model, set()\nmodel = nn.DataParallel(model, [0, 0])"
    )
    code = code.replace("Dropout(0.1)", "Identity()")
    seen = same(code, settings, "cuda", 0.1).variables["seen"]
    assert (False, torch.bfloat16 if "precision" in settings else torch.float32) in seen
    assert all(not is_bare and dtype is not torch.float16 for is_bare, dtype in seen)


def test_a_replica_runs_its_own_weights():
    replicate = """
replica = model._replicate_for_data_parallel()
replica._modules = model._modules | {"last": nn.Identity()}
result = [replica(x).shape[1]]
"""
    same(loop() + replicate, {"precision": "bf16"}, "cpu")


def test_a_lever_that_breaks_the_model_does_not_end_the_training():
    code = loop("if len(x) == 5: h.detach().numpy()", before="x = x[:5] if late else x") + "result = [len(result)]"
    assert "BFloat16" in same(code, {"precision": "bf16"}, "cpu").why("precision")


def test_the_scripts_own_error_is_raised_as_it_is():
    with pytest.raises(ZeroDivisionError):
        run(loop("1 / (len(x) - 5)", before="x = x[:5] if late else x"), {"precision": "bf16", "cuda_graphs": True})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("handed", "share"), [("self.kept = h", 0.8), ("self.kept = h[:, :2]", 0), ("return h.chunk(2, 1)[0]", 0)]
)
def test_what_a_model_hands_out_has_the_scripts_own_layout(handed, share, device):
    code = f"""
        torch.backends.cudnn.allow_tf32 = False
        class Net(nn.Sequential):
            kept = None
            def forward(self, x):
                h = self[0](x)
                {handed}
                return self[1](h)
        model, result = Net(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3)).to(device), []
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        for step in range(20):
            optimizer.zero_grad()
            out = model(torch.randn(8, 3, 6, 6).to(device))
            out.square().mean().backward()
            optimizer.step()
            result.append((out if model.kept is None else model.kept)[0].view(-1)[5].item())
        """
    assert same(code, {"channels_last": True}, device).share("channels_last") >= share


@pytest.mark.gpu
@pytest.mark.parametrize("hooked", [False, True])
def test_attention_with_dropout_keeps_its_seed_where_each_backward_pass_looks_for_it(hooked):
    forward = "q = h.view(1, 2, 8, 16)\nout = out + F.scaled_dot_product_attention(q, q, q, dropout_p=0.2).mean()"
    code = loop(forward + "\nh.register_hook(lambda g: g * GAIN)" * hooked, "GAIN = 1")
    code = code.replace("    loss.backward()", "    GAIN = 1 + late\n    loss.backward()\n    GAIN = 1")
    assert same(code, {"cuda_graphs": True}, "cuda").share("cuda_graphs") > 0.75


COLUMNS = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.few, self.many, self.last = nn.Embedding(2, 4), nn.Embedding(900, 4), nn.Linear(4, 1)
    def forward(self, x):
        return self.last(self.few(x[:, 0]) + self.many(x[:, 1]))
model, result = Net().to(device), []
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x in torch.stack([torch.randint(2, (20, 8)), torch.randint(900, (20, 8))], -1).to(device):
    optimizer.zero_grad()
    (loss := model(x).square().mean()).backward()
    optimizer.step()
    result.append(loss.item())
"""


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_is_given_only_the_scripts_own_batches(device):
    assert same(COLUMNS, {"cuda_graphs": True}, device).share("cuda_graphs") > 0.8


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("settings", "rare"),
    [
        ({"channels_last": True}, "h.as_strided((len(h), 8), (288, 1))"),
        ({"precision": "bf16"}, "torch.empty(0, device=device).set_(h.untyped_storage())[:8].nan_to_num().tanh()"),
        ({"precision": "bf16"}, "h.view(torch.int16).div(1000)"),
    ],
)
def test_code_that_reads_raw_memory_counts_even_if_no_audit_runs_it(settings, rare, device):
    code = f"""
        class Net(nn.Sequential):
            def forward(self, x):
                h = self[0](x)
                return self[1](h.mean((2, 3))) + ({rare}.mean() if x.mean() > 5 else 0)
        model, result = Net(nn.Conv2d(3, 8, 3), nn.Linear(8, 1)).to(device), []
        optimizer = torch.optim.SGD(model.parameters(), 0.001)
        for step, x in enumerate(torch.rand(30, 4, 3, 8, 8).to(device)):
            optimizer.zero_grad()
            (loss := model(x + 10 * (step == 25)).square().mean()).backward()
            optimizer.step()
            result.append(loss.item())
        """
    assert "raw memory" in same(code, settings, device).why(*settings)


def test_a_model_that_the_compiler_cannot_trace_is_named_as_such():
    levered = same(loop(setup="Net.forward = torch.compiler.disable(Net.forward)"), {"compile": True}, "cpu")
    assert "could trace no part" in levered.why("compile")


@pytest.mark.parametrize("logs", [False, True])
def test_a_model_with_hydras_settings_and_loguru_is_replayed_unless_it_logs(logs):
    code = f"""
        from loguru import logger
        from omegaconf import OmegaConf
        class Net(nn.Linear):
            def forward(self, x):
                cfg.logs and logger.info("called")
                return super().forward(x) * cfg.model.by
        cfg = OmegaConf.create({{"logs": {logs}, "model": {{"by": "${{by}}"}}, "by": 1}})
        model, result, sink = Net(4, 1), [], logger.add("log")
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step, x in enumerate(torch.rand(30, 8, 4)):
            step == 10 and Path("log").write_text("")
            step == 20 and cfg.update(by=2)
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            optimizer.step()
            result.append(loss.item())
        logger.remove(sink)
        result.append(min(20, Path("log").read_text().count("called")))
        """
    assert (same(code, {"cuda_graphs": True}, "cpu").share("cuda_graphs") > 0.5) != logs


UNREADABLE = {
    "a dead proxy": "import weakref\nspare = weakref.proxy(nn.ReLU())",
    "a strict lookup": "class Of:\n __slots__ = ()\n def __getattr__(self, name): return {}[name]\nspare = Of()",
}


@pytest.mark.parametrize("settings", [{"cuda_graphs": True}, {"precision": "bf16"}])
@pytest.mark.parametrize("name", UNREADABLE)
def test_an_object_that_fails_when_it_is_looked_at_does_not_end_the_training(name, settings):
    code = """
class Net(nn.Sequential):
    def forward(self, x):
        return super().forward(x) if len(x) else self.spare
model, result = Net(nn.Linear(4, 4), nn.Linear(4, 1)), []
vars(model)["spare"] = spare
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for x in torch.rand(20, 8, 4):
    optimizer.zero_grad()
    (loss := (model(x) - 1).square().mean()).backward()
    optimizer.step()
    result.append(loss.item())
"""
    ran = same(UNREADABLE[name] + code, settings, "cpu", rel=0.02)
    assert len(ran.result) == 20 and bool(ran.why(*settings)) == (ran.share(*settings) == 0)


@pytest.mark.parametrize("settings", [{"cuda_graphs": True}, {"pad_lengths": True}, {"channels_last": True}])
@pytest.mark.parametrize("made", ["torch.jit.script(body)", "torch.jit.trace(body, torch.rand(8, 4))"])
def test_a_part_in_torchscript_trains_the_same(made, settings):
    code = f"""
        body = nn.Sequential(*(nn.Linear(4, 4) for _ in range(6)))
        model, result = nn.Sequential({made}, nn.Linear(4, 1)), []
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for x in torch.rand(12, 8, 4):
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            optimizer.step()
            result.append(loss.item())
        """
    assert len(same(code, settings, "cpu").result) == 12
