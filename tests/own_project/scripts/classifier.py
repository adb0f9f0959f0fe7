"""torchmetrics, and an optimiser and a scheduler from the config. The script names the classes, not the config."""

import lightning as L
from lightning.pytorch.cli import LightningCLI
from shapes import Shapes
from torch import nn
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassF1Score


class Classifier(L.LightningModule):
    def __init__(self, width: int = 16, dropout: float = 0.1):
        super().__init__()
        self.save_hyperparameters()
        hidden = [nn.Linear(16, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(dropout)]
        self.net = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(width, 3))
        metrics = MetricCollection({"acc": MulticlassAccuracy(3), "f1": MulticlassF1Score(3)})
        self.train_metrics, self.val_metrics = metrics.clone(prefix="train_"), metrics.clone(prefix="val_")
        self.test_acc = MulticlassAccuracy(3)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = nn.functional.cross_entropy(logits := self(x), y)
        self.train_metrics(logits, y)
        self.log("train_loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        self.log_dict(self.train_metrics, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        x, y = batch
        self.val_metrics.update(logits := self(x), y)
        self.log("val_loss", nn.functional.cross_entropy(logits, y), sync_dist=True)
        self.log_dict(self.val_metrics)

    def test_step(self, batch, batch_idx):
        self.test_acc.update(self(batch[0]), batch[1])
        self.log("test_acc", self.test_acc)

    def predict_step(self, batch, batch_idx):
        return self(batch[0]).argmax(dim=1)


if __name__ == "__main__":
    cli = LightningCLI(Classifier, Shapes)
