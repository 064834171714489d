import lightning
import torch
from common import BATCH, Model, Stopwatch, dataset


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.stopwatch = Model(), Stopwatch()

    def training_step(self, batch):
        return self.model(*batch)["loss"]

    def on_train_batch_end(self, *_):
        self.stopwatch.step()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(dataset(), BATCH, shuffle=True)


lightning.Trainer(max_epochs=10_000, logger=False, enable_checkpointing=False, enable_progress_bar=False).fit(Task())
