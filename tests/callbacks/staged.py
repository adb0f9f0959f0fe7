"""Somebody else's module and DataModule, with settings for stages to change."""

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import nn
from torch.utils.data import DataLoader

from tests.callbacks.user_module import dataset


class Counting(LightningModule):
    """Notes each batch's rate and size. ``scores`` are the validation losses that it reports, by epoch."""

    def __init__(self, frozen: bool = False, scores: list[float] | None = None):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.body, self.head = nn.Sequential(nn.Linear(5, 4), nn.Dropout(0.2)), nn.Linear(4, 1)
        self.rates, self.sizes, self.epoch_starts = [], [], []

    def settings_changed(self):
        self.body.requires_grad_(not self.hparams.frozen)

    def on_train_epoch_start(self):
        self.epoch_starts.append((self.head.weight.detach().clone(), len(self.trainer.optimizers[0].state)))

    def training_step(self, batch, batch_idx):
        self.rates.append(self.trainer.optimizers[0].param_groups[0]["lr"])
        self.sizes.append(len(batch[0]))
        return nn.functional.mse_loss(self.head(self.body(batch[0])), batch[1])

    def validation_step(self, batch, batch_idx):
        scores = self.hparams.scores
        self.log("val/loss", scores[self.current_epoch] if scores else self.head.weight.sum(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


class Sized(LightningDataModule):
    def __init__(self, batches: int = 2, batch_size: int = 2):
        super().__init__()
        self.batches, self.batch_size = batches, batch_size

    def train_dataloader(self):
        return DataLoader(dataset(self.batches * self.batch_size), self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(dataset(2), 2)
