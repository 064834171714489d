from common import BATCH, Model, Stopwatch, dataset
from transformers import Trainer, TrainerCallback, TrainingArguments

stopwatch = Stopwatch()


class Timing(TrainerCallback):
    def on_step_end(self, *_, **__):
        stopwatch.step()


arguments = TrainingArguments(
    "trainer_output",
    per_device_train_batch_size=BATCH,
    num_train_epochs=10_000,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
samples = [{"x": x, "labels": label} for x, label in dataset()]
Trainer(Model(), arguments, train_dataset=samples, callbacks=[Timing()]).train()
