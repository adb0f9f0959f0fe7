"""An injected backbone, optimiser and scheduler, and a writer of predictions."""

from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.cli import LightningCLI, LRSchedulerCallable, OptimizerCallable
from torch import nn


class Backbone(nn.Module):
    def __init__(self, channels: int = 4):
        super().__init__()
        self.features = 4 * channels
        self.layers = nn.Sequential(nn.Conv2d(1, channels, 3), nn.ReLU(), nn.Dropout(0.1), nn.Flatten())

    def forward(self, x):
        return self.layers(x)


class Finetuner(L.LightningModule):
    def __init__(
        self,
        backbone: nn.Module,
        optimizer: OptimizerCallable = torch.optim.Adam,
        scheduler: LRSchedulerCallable = torch.optim.lr_scheduler.ConstantLR,
    ):
        super().__init__()
        self.save_hyperparameters()
        self.backbone, self.head = backbone, nn.Linear(backbone.features, 3)
        self.optimizer, self.scheduler = optimizer, scheduler

    def forward(self, x):
        return self.head(self.backbone(x))

    def on_train_epoch_start(self):
        self.smoothing = 0.2 / (1 + self.current_epoch)

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self(batch[0]), batch[1], label_smoothing=self.smoothing)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", nn.functional.cross_entropy(self(batch[0]), batch[1]), sync_dist=True)

    def test_step(self, batch, batch_idx):
        self.log("test_loss", nn.functional.cross_entropy(self(batch[0]), batch[1]))

    def predict_step(self, batch, batch_idx):
        return self(batch[0]).softmax(dim=1)

    def configure_optimizers(self):
        optimizer = self.optimizer(self.parameters())
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": self.scheduler(optimizer), "interval": "step"}}


class Writer(BasePredictionWriter):
    def __init__(self, path: Path):
        super().__init__("epoch")
        self.path = path

    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        torch.save(predictions, self.path)


if __name__ == "__main__":
    cli = LightningCLI()
