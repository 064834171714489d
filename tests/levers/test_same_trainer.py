"""Hugging Face's Trainer logs and learns the same when it does not wait for the backward pass."""

import pytest
import torch

from support.applying import DEVICES, run

CODE = """
import transformers
class Model(nn.Linear):
    def forward(self, x, labels):
        return {{"loss": super().forward(x).square().mean() + labels.sum()}}
class Trainer(transformers.Trainer):
    def training_step(self, *args, **kwargs):
        loss = super().training_step(*args, **kwargs)
        {own}
        return loss
rows = [{{"x": torch.rand(4), "labels": float("{odd}" if at % 10 == 3 else 0)}} for at in range(40)]
options = transformers.TrainingArguments(
    "out", per_device_train_batch_size=2, gradient_accumulation_steps=2, num_train_epochs=1, logging_steps=1,
    report_to=[], disable_tqdm=True, use_cpu=device == "cpu", save_strategy="no", dataloader_pin_memory=False,
)
(trainer := Trainer(model := Model(4, 1), options, train_dataset=rows)).train()
result = repr([[each.get("loss") for each in trainer.state.log_history], model.weight.tolist()])
"""


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("odd", "own"),
    [
        ("0", ""),
        ("nan", ""),
        ("-inf", ""),
        ("0", "loss /= self.state.global_step % 3"),
        ("0", "torch.save(loss, 'loss.pt'), torch.load('loss.pt', weights_only=True)"),
    ],
)
def test_a_loss_that_is_not_finite_is_still_left_out_of_the_log(odd, own, device):
    code = CODE.format(odd=odd, own=own)
    plain, early = run(code, None, device), run(code, {"run_ahead": True}, device)
    assert early.result == plain.result and "nan" not in plain.result and early.share("run_ahead") > 0.6


@pytest.mark.gpu
def test_the_host_goes_on_and_no_batch_is_overwritten_while_the_card_is_busy():
    slow = """
        weight = self.model.weight
        if not weight._backward_hooks:
            weight.register_hook(lambda _: torch.cuda._sleep(10**8))
        busy.append(not torch.cuda.current_stream().query())"""
    code = "busy = []\n" + CODE.format(odd="0", own="").replace("kwargs):", "kwargs):" + slow)
    code = code.replace("logging_steps=1", "logging_steps=5")
    plain, ahead = run(code, None, "cuda"), run(code, {"run_ahead": True}, "cuda")
    torch.cuda.synchronize()
    assert ahead.result == plain.result and sum(ahead.variables["busy"]) > 12 > sum(plain.variables["busy"])
