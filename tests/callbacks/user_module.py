"""Somebody else's module, and the same training as a plain torch loop with each trick written out by hand."""

import math

import torch
from lightning.pytorch import Callback, LightningModule
from torch import nn

from lightning_tasks import ResumableLoader
from lightning_tasks.callbacks import (
    EMA,
    AdaptiveWeightDecay,
    BatchRenormSchedule,
    Lookahead,
    StagedLR,
    SWASnapshots,
    convert_batch_norm,
)
from tests.support import quiet_trainer

BATCH_SIZE, ROWS, EPOCHS = 4, 40, 2
RATES, DECAYS = (0.02, 0.01), (0.3, 0.0)
SETTINGS = {
    StagedLR: {"phases": [{"end": 3, "lr": [0.01, 0.04]}, {"lr": 0.005}], "unit": "step", "scale": 0.5},
    AdaptiveWeightDecay: {"refresh_every_n_batches": 2, "sensitivity": 20, "lr_exponent": 1},
    BatchRenormSchedule: {"adjustment_samples": 50},
    Lookahead: {"k": 3, "alpha": 0.5, "scale_lr": True},
    SWASnapshots: {"period_samples": 14, "scale": 4},
    EMA: {"decay": 0.75},
}


def make_callbacks(classes):
    return [cls(**SETTINGS[cls]) for cls in classes]


def dataset(rows=ROWS):
    generator = torch.Generator().manual_seed(1)
    inputs = 3 * torch.randn(rows, 5, generator=generator) + 1
    return torch.utils.data.TensorDataset(inputs, inputs.sum(dim=1, keepdim=True).sin())


def loader(**settings):
    return ResumableLoader.from_dataset(dataset(), BATCH_SIZE, seed=0, **settings)


def val_loader():
    return torch.utils.data.DataLoader(dataset(8), BATCH_SIZE)


class UserModule(LightningModule):
    def __init__(self, scheduler=False):
        super().__init__()
        torch.manual_seed(0)
        layers = nn.Sequential(
            nn.Linear(5, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.25), nn.Linear(8, 1)
        )
        self.layers, self.scheduler = convert_batch_norm(layers), scheduler

    def forward(self, inputs):
        return self.layers(inputs)

    def loss(self, batch):
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        groups = [[p for p in self.parameters() if (p.dim() > 1) == is_matrix] for is_matrix in (True, False)]
        optimizer = torch.optim.AdamW(
            [{"params": g, "lr": rate, "weight_decay": d} for g, rate, d in zip(groups, RATES, DECAYS, strict=True)]
        )
        if not self.scheduler:
            return optimizer
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.8)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class SameDropout(Callback):
    """Starts the random stream where ``plain_loop`` starts it."""

    def on_train_start(self, trainer, module):
        torch.manual_seed(100 + trainer.global_rank)


def half_squares(tensors):
    return sum(float(tensor.detach().square().sum()) for tensor in tensors) / 2


def blend(average, state, share, with_buffers):
    for name, live in state.items():
        is_copied = not live.is_floating_point() or ("running" in name and not with_buffers)
        average[name] = live.clone() if is_copied else average[name] + share * (live - average[name])


def plain_loop(classes, scheduler=False, accumulate=1, scaler=None):
    """The live state and each average, with the settings of ``SETTINGS``. Works on any number of ranks."""
    module = UserModule(scheduler)
    configured = module.configure_optimizers()
    optimizer = configured["optimizer"] if scheduler else configured
    groups, parameters = optimizer.param_groups, list(module.parameters())
    rank, ranks = (
        (torch.distributed.get_rank(), torch.distributed.get_world_size())
        if torch.distributed.is_initialized()
        else (0, 1)
    )
    network = nn.parallel.DistributedDataParallel(module.layers) if ranks > 1 else module.layers
    baseline, steering = half_squares(groups[0]["params"]), 1.0
    slow = [parameter.detach().clone() for parameter in parameters]
    averages = {EMA: {name: tensor.clone() for name, tensor in module.state_dict().items()}}
    step = samples = samples_at_snapshot = step_at_ema = 0
    batches, scaler = loader(), scaler or torch.amp.GradScaler("cpu", enabled=False)
    torch.manual_seed(100 + rank)
    for epoch in range(EPOCHS):
        batches.set_epoch(epoch)
        pending = 0
        for index, (inputs, targets) in enumerate(batches):
            scale = 0.5 if StagedLR in classes else 1.0
            if StagedLR in classes:
                rate = 0.01 + 0.03 * step / 3 if step < 3 else 0.005
                groups[0]["lr"], groups[1]["lr"] = scale * rate, scale * rate / 2
            if AdaptiveWeightDecay in classes:
                if index % 2 == 0:
                    steering = 4 ** math.tanh(20 * math.log(half_squares(groups[0]["params"]) / baseline))
                groups[0]["weight_decay"] = DECAYS[0] * scale * steering
            if BatchRenormSchedule in classes:
                progress = 1 - math.exp(-samples / 50)
                module.layers[1].rmax, module.layers[1].dmax = 1 + 2 * progress, 5 * progress

            completes_step = (index + 1) % accumulate == 0 or index + 1 == len(batches)
            network.require_backward_grad_sync = completes_step
            with torch.autocast("cpu", torch.float16, enabled=scaler.is_enabled()):
                loss = nn.functional.mse_loss(network(inputs), targets)
            scaler.scale(loss / accumulate).backward()
            pending += BATCH_SIZE * ranks
            if not completes_step:
                continue
            rates = [group["lr"] for group in groups]
            for group in groups:
                group["lr"] *= 2 if Lookahead in classes else 1
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            groups[0]["lr"], groups[1]["lr"] = rates
            if scheduler:
                configured["lr_scheduler"]["scheduler"].step()
            step, samples, pending = step + 1, samples + pending, 0

            if Lookahead in classes:
                if step % 3:
                    continue
                for slow_weight, parameter in zip(slow, parameters, strict=True):
                    slow_weight += 0.5 * (parameter.detach() - slow_weight)
                    parameter.data.copy_(slow_weight)
            if samples - samples_at_snapshot >= 14:
                averages.setdefault(SWASnapshots, {name: t.clone() for name, t in module.state_dict().items()})
                blend(averages[SWASnapshots], module.state_dict(), 1 / 4, with_buffers=False)
                samples_at_snapshot = samples
            blend(averages[EMA], module.state_dict(), 1 - 0.75 ** (step - step_at_ema), with_buffers=True)
            step_at_ema = step
    return module.state_dict(), {cls: average for cls, average in averages.items() if cls in classes}


def copy_of(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


class Watch(Callback):
    """The weights in the module after each training batch and during each validation."""

    def __init__(self):
        self.live, self.validated = {}, {}

    def on_train_batch_end(self, trainer, module, *_):
        self.live[trainer.global_step] = copy_of(module)

    def on_validation_batch_start(self, trainer, module, *_):
        self.validated[trainer.global_step] = copy_of(module)


def fit(*callbacks, module=None, ckpt_path=None, **settings):
    module, watch = module or UserModule(), Watch()
    trainer = quiet_trainer(callbacks=[*callbacks, watch], **{"max_epochs": 1} | settings)
    trainer.fit(module, loader(), val_loader(), ckpt_path=ckpt_path)
    return module, watch, trainer
