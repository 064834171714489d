"""Levers that act on a model's parts, and on transformers whose lengths vary, train what the script trains."""

import textwrap

import pytest
import torch

from scalesweep.trainables.levers.compile import graphs_compiled
from scalesweep.trainables.padding import tokens
from scalesweep.trainables.padding.sizes import padded
from support.applying import DEVICES, same

GRAPHS, PAD = {"cuda_graphs": True}, {"pad_lengths": True}
BLOCKS = """
from torch.utils.checkpoint import checkpoint
class Block(nn.Sequential):
    gain = 1
    def __init__(self):
        super().__init__(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout({dropout}), nn.Linear(16, 8))
    def forward(self, x):
        return x + self.gain * super().forward(x)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.last = nn.ModuleList(Block() for _ in range(4)), nn.Linear(8, 2)
    def forward(self, x):
        for at, block in enumerate(self.blocks):
{call}
        return self.last(x)
model, result = Net().to(device), []
optimizer = torch.optim.SGD(model.parameters(), 0.02, 0.9)
for step, x in enumerate(torch.randn(40, 16, 8).to(device)):
    late = step >= 20
{before}
    loss = (model(x) - x[:, :2]).square().mean() + {more}
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    result.append(loss.item())
result += [each.float().sum().item() for each in model.state_dict().values()]
"""
WAITS = "x = block(x) / (1 + (x.sum().item() > 1e9))"


def blocks(call=WAITS, before="", more="0", dropout=0.1):
    parts = {"call": textwrap.indent(call, " " * 12), "before": textwrap.indent(before, " " * 4)}
    return BLOCKS.format(more=more, dropout=dropout, **parts)


SPLIT = {
    "it waits for the card": blocks(),
    "it drops layers at random": blocks("x = block(x) if random.random() > 0.2 else x"),
    "it sets a part's state": blocks("block.gain = 1 + late * (x.sum().item() < 1e9) / 2\nx = block(x)"),
    "it writes to a part's output": blocks(WAITS + "\nx = block(x).mul_(0.5)"),
    "a part is replaced": blocks(before="if step == 20: model.blocks[1] = Block().to(device)"),
    "a part gets a hook": blocks(before="if step == 20: model.blocks[1][2].register_forward_hook(lambda *a: a[2] / 2)"),
    "the script calls a part itself": blocks(more="model.blocks[0](x).square().mean()"),
    "a part is frozen": blocks(before="model.blocks[0].requires_grad_(not late)"),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", SPLIT)
def test_the_parts_of_a_model_are_captured_though(name, device):
    levered = same(SPLIT[name], GRAPHS, device)
    assert levered.share("cuda_graphs") > 0.75 and "only parts" in levered.training.tally.limits["cuda_graphs"]
    assert not any("_compiled_call_impl" in vars(each) for each in levered.variables["model"].modules())


SPARE = "model.spare = nn.Sequential(*[nn.Tanh() for _ in range(6)])\n"
COPIES = """
if step == 20:
    import io, pickle
    part, file = model.blocks[1].eval(), io.BytesIO()
    torch.jit.save(torch.jit.trace(part, x), file)
    twins = [copy.deepcopy(part), torch.jit.load(io.BytesIO(file.getvalue())), torch.export.export(part, (x,)).module()]
    assert pickle.dumps(part[0]) and "_compiled_call_impl" not in part.__getstate__()
    part.train(), torch.jit.script(model.spare)
if step == 39:
    result += [twin(x).sum().item() for twin in twins]
"""


@pytest.mark.parametrize("device", DEVICES)
def test_copies_and_exports_of_a_part_are_plain(device):
    assert (
        same(blocks(before=COPIES).replace("optimizer =", SPARE + "optimizer ="), GRAPHS, device).share("cuda_graphs")
        > 0.75
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("settings", [{}, {"precision": "bf16"}], ids=["alone", "bf16"])
def test_a_gradient_penalty_goes_through_the_parts(settings, device):
    penalty = "(torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean() if late else 0)"
    code = blocks(before="x = x.clone().requires_grad_()", more=penalty, dropout=0)
    assert same(code, GRAPHS | settings, device, 0.05 if settings else 2e-3).share("cuda_graphs") > 0.4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_part_is_left_to_run_again(reentrant, device):
    code = blocks(f"x = checkpoint(block, x, use_reentrant={reentrant}) if at else block(x)")
    assert (same(code, GRAPHS, device).share("cuda_graphs") > 0.75) != reentrant  # which no audit can run again


@pytest.mark.parametrize(
    ("settings", "device"), [({}, "cpu"), *(pytest.param(each, "cuda", marks=pytest.mark.gpu) for each in ({}, GRAPHS))]
)
def test_a_repeated_block_is_compiled_once(settings, device):
    before = graphs_compiled()
    levered = same(blocks(dropout=0), {"compile": True} | settings, device, 5e-3)
    assert graphs_compiled() - before <= 2 + 2 * bool(settings)  # the first block's input needs no gradient
    assert all(levered.share(axis) > 0.8 for axis in ("compile", *settings))


@pytest.mark.parametrize(
    ("sizes", "graphs"), [([8] * 19 + [5], 1), ([8] * 60 + [5, 3], 1), ([8] * 20 + [5] * 20, 2), ([8, 8, 5], 2)]
)
def test_an_epochs_short_last_batch_is_not_worth_a_compilation_but_a_lasting_shape_is(sizes, graphs):
    code = f"""
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        optimizer, result = torch.optim.SGD(model.parameters(), 0.1), []
        for size in 2 * {sizes}:
            loss = model(torch.randn(size, 4)).square().mean()
            optimizer.zero_grad(), loss.backward(), optimizer.step(), result.append(loss.item())
    """
    before, levered = graphs_compiled(), same(code, {"compile": True}, "cpu")
    assert graphs_compiled() - before == graphs and levered.share("compile") > 0.6


def test_a_part_inside_a_compiled_block_is_traced_through():
    code = blocks(dropout=0).replace("nn.Tanh()", "nn.Sequential(nn.Tanh(), *[nn.Identity() for _ in range(5)])")
    assert same(code, {"compile": True}, "cpu", 5e-3).share("compile") > 0.8


def test_blocks_that_each_read_their_own_number_are_all_compiled():
    call = "block.table, block.number = table, at\nx = block(x)"
    code = blocks(call, dropout=0).replace("range(4)", "range(10)").replace("self.gain", "self.table[self.number]")
    before, levered = graphs_compiled(), same("table = [0.1] * 10" + code, {"compile": True}, "cpu", 5e-3)
    assert graphs_compiled() - before >= 10 and levered.share("compile") > 0.8


def test_what_was_compiled_is_there_when_the_lever_comes_back():
    before = """
        from scalesweep.trainables.levers import Switchboard, compile
        board = board if step else training and Switchboard(training)
        training and board.set({"compile": True} if step % 13 < 8 and step < 39 else {})
        step in (8, 39) and vars(model).setdefault("counts", []).append(compile.graphs_compiled())
    """
    levered = same(blocks("x = block(x)", textwrap.dedent(before), dropout=0), {}, "cpu", 5e-3)
    assert levered.share("compile") > 0.4 and len(set(levered.variables["model"].counts)) == 1


def test_the_script_may_compile_a_function_that_calls_its_levered_model():
    before = "if step == 20: fast = torch.compile(lambda x: model(x).square().mean(), backend='eager')"
    code = blocks("x = block(x)", before, "(fast(x) if late else 0)", 0)
    assert same(code, GRAPHS, "cpu").share("cuda_graphs") > 0.4


TRANSFORMER = """
import transformers
sizes = dict(vocab_size=50, hidden_size=16, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=2)
sizes |= dict(intermediate_size=32, ffn_dim=32, hidden_dim=32, word_embed_proj_dim=16, embedding_size=16, head_dim=8)
config = transformers.AutoConfig.for_model("{kind}", **sizes, use_cache={cache}, pad_token_id=1)
vars(config).update({{name: 0.0 for name, value in vars(config).items() if "drop" in name and type(value) is float}})
model = transformers.AutoModelForSequenceClassification.from_config(config).to(device).train()
optimizer, result, more = torch.optim.SGD(model.parameters(), 0.05), [], {{}}
for step in range({steps}):
    ids = torch.randint(2, 50, (4, random.randrange(6, 32))).to(device)
    ids[1, -4:] = ids[2, :3] = 1
{before}
    out = model(input_ids=ids, attention_mask=(ids != 1).long(), labels=ids[:, 3] % 2, **more)
    layers = getattr(getattr(out, "past_key_values", None), "layers", ())
{between}
    optimizer.zero_grad()
    out.loss.backward()
    optimizer.step()
    kept = [*(out.hidden_states or ()), *(each for layer in layers for each in (layer.keys, layer.values))]
    result += [out.loss.item(), *(each.abs().mean().item() + each.numel() % 7 for each in kept)]
    result += [each.is_contiguous() for each in out.hidden_states or ()] + [each.get_seq_length() for each in layers]
"""


def transformer(kind="bert", steps=40, before="", between="", cache=False):
    lines = {"before": textwrap.indent(before, " " * 4), "between": textwrap.indent(between, " " * 4)}
    return TRANSFORMER.format(kind=kind, steps=steps, cache=cache, **lines)


@pytest.mark.parametrize("kind", tokens.KINDS)
def test_padding_changes_nothing_in(kind):
    asked = "more = {'output_hidden_states': step > 3, 'use_cache': step > 2}"
    levered = same(transformer(kind, 6, asked), PAD, "cpu", 1e-5)
    assert levered.share("pad_lengths") >= 0.5 and not levered.why("pad_lengths")


@pytest.mark.parametrize("window", [8, 32, 33])
def test_a_cache_with_a_sliding_window_keeps_the_same_tokens(window):
    code = transformer("mistral", 14, "ids = ids[:, : 6 + step % 2 * 4].contiguous()", cache=True)
    levered = same(
        code.replace("pad_token_id=1", f"pad_token_id=1, sliding_window={window}"), GRAPHS | PAD, "cpu", 1e-5
    )
    assert levered.share("cuda_graphs") > 0.3


ACTIVATIONS = {
    "a hidden state": ("more = {'output_hidden_states': step > 20}", "out.hidden_states[1]"),
    "the cache's values": ("", "layers[0].values"),
}
GRADIENTS = {
    "a hook": "{}.register_hook(lambda gradient: result.append(gradient.shape[-2]) or gradient * 50)",
    "asked for": "result += torch.autograd.grad(out.loss, {}, retain_graph=True)[0][0].mul(99).flatten().tolist()",
}


@pytest.mark.parametrize("settings", [PAD, GRAPHS | PAD], ids=["padded", "and replayed"])
@pytest.mark.parametrize("use", GRADIENTS)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_script_gets_the_true_gradient_of(name, use, settings):
    before, activation = ACTIVATIONS[name]
    between = f"if step > 20: {GRADIENTS[use].format(activation)}"
    assert same(transformer("llama", 24, before, between, True), settings, "cpu", 1e-4).share("pad_lengths") > 0.8


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["gpt2", "llama", "mistral"])
def test_blocks_that_fill_a_cache_are_replayed(kind, device):
    count = "parts = training and {type(a).__name__: b.notes for a, b in training.models.all[0].parts.all.items()}"
    levered = same(transformer(kind, cache=True) + count, GRAPHS | PAD | {"cudnn_attention": False}, device)
    (notes,) = (own for name, own in levered.variables["parts"].items() if name.endswith(("Block", "Layer")))
    assert notes["cuda_graphs"].captured and not notes["cuda_graphs"].is_split and levered.share("cuda_graphs") > 0.75


def test_and_compiled_once():
    code = transformer("llama", 6, "ids = ids[:, :6].contiguous()", "layers[1].keys.view(-1)", True)
    before, levered = graphs_compiled(), same(code.replace("layers=2", "layers=5"), {"compile": True}, "cpu", 5e-3)
    assert graphs_compiled() - before <= 2 and levered.share("compile") > 0.5


@pytest.mark.parametrize("settings", [GRAPHS, {"compile": True}])
def test_a_hook_may_still_read_the_whole_cache_inside_a_block(settings):
    before = """
        def scale(module, args, kwargs, output):
            (cache,) = (each for each in kwargs.values() if isinstance(each, transformers.Cache))
            return output * (1 + cache.layers[0].keys.mean())
        ids = ids[:, :6].contiguous()
        step == 9 and model.model.layers[1].register_forward_hook(scale, with_kwargs=True)
    """
    code = transformer("llama", 14, textwrap.dedent(before), cache=True).replace("layers=2", "layers=5")
    assert same(code, settings, "cpu", 5e-3).share(*settings) > 0.5


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["bert", "opt", "llama"])
def test_graphs_hold_a_transformer_whose_lengths_vary(kind, device):
    levered = same(transformer(kind), GRAPHS | PAD | {"cudnn_attention": False}, device)
    assert levered.share("cuda_graphs") > 0.75 and levered.share("pad_lengths") > 0.9


@pytest.mark.parametrize("device", DEVICES)
def test_hidden_states_that_are_asked_for_only_later_are_all_there(device):
    asked = "if not step: model(ids, output_hidden_states=True)\nmore = {'output_hidden_states': step > 30}"
    assert same(transformer(before=asked), GRAPHS | PAD, device).share("pad_lengths") > 0.9


def test_nor_does_a_rehearsal_add_to_them():
    code = transformer(before="more = {'output_hidden_states': step > 20}\nids = ids.repeat(1, 1 + step // 20)")
    assert same(code, GRAPHS | PAD, "cpu").share("cuda_graphs") > 0.4


CAUSAL = """
import transformers
config = transformers.GPT2Config(vocab_size=30, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
model, result = transformers.GPT2LMHeadModel(config).to(device), []
optimizer = torch.optim.SGD(model.parameters(), 0.05)
for step, ids in enumerate(torch.randint(30, (30, 2, 8)).to(device)):
    out = model(input_ids=ids, labels=ids)
    loss = out.loss + (step > 20 and model(ids, past_key_values=out.past_key_values).logits.square().mean())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    result += [loss.item(), out.past_key_values.layers[1].keys.sum().item()]
"""


def test_a_causal_model_is_captured_with_the_cache_that_it_returns():
    assert same(CAUSAL, GRAPHS, "cpu").share("cuda_graphs") > 0.6


SEEN = {
    "foreign layer": "if step == 20: model.bert.embeddings.dropout = torch.ao.quantization.FakeQuantize()",
    "a hook": "if step == 20: model.bert.encoder.register_forward_hook(lambda *a: result.append(a[2][0].shape[1]))",
    "its attention": "more = {'output_attentions': step >= 20}",
    "`encoder_attention_mask`": "more = {'encoder_attention_mask': ids} if step >= 20 else {}",
}


@pytest.mark.parametrize("name", SEEN)
def test_padding_steps_aside_where_it_would_be_seen_by(name):
    levered = same(transformer(before=SEEN[name]), PAD, "cpu", 1e-5)
    assert 0.4 < levered.share("pad_lengths") <= 0.5 and name in levered.why("pad_lengths")


def test_few_lengths_are_left_and_little_is_added():
    lengths = torch.tensor([[length, padded(length)] for length in range(1, 4097)])
    assert len(lengths[:512, 1].unique()) == 16 and all(padded(int(n)) == n for n in lengths[:, 1].unique())
    assert (lengths[:, 1] >= lengths[:, 0]).all() and (lengths[64:, 1] < 1.25 * lengths[64:, 0]).all()


@pytest.mark.parametrize("device", DEVICES)
def test_the_operators_of_a_step_are_all_counted_under_graphs(device):
    code = """
        import contextlib
        from scalesweep.trainables.probes.operators import Operators
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).to(device)
        optimizer, counted = torch.optim.Adadelta(model.parameters()), Operators(torch.device(device))
        for step in range(40):
            with counted if step == 39 else contextlib.nullcontext():
                loss = model(torch.randn(4, 8, device=device)).square().mean()
                optimizer.zero_grad(), loss.backward(), optimizer.step()
        result = [counted.flop()]
    """
    levered = same(code, GRAPHS, device)
    assert levered.result == [5 * 2 * 4 * 8 * 8] and levered.share("cuda_graphs") > 0.8
