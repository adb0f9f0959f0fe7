"""Two optimisers, stepped by hand. Its classes are saved as those of ``__main__``."""

import lightning as L
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits


class GAN(L.LightningModule):
    def __init__(self, latent_dim=4, lr=0.002, betas=(0.5, 0.999), noise=2.0, **notes):
        super().__init__()
        self.save_hyperparameters()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(latent_dim, 16), nn.LeakyReLU(0.2), nn.Linear(16, 16))
        self.discriminator = nn.Sequential(nn.Flatten(), nn.Linear(16, 8), nn.LeakyReLU(0.2), nn.Linear(8, 1))

    def forward(self, z):
        return self.generator(z).view(-1, 1, 4, 4)

    def loss(self, images, is_real):
        scores = self.discriminator(images)
        return binary_cross_entropy_with_logits(scores, torch.full_like(scores, is_real))

    def fakes(self, like):
        spread = torch.tensor(self.hparams.noise)
        return self(torch.normal(torch.zeros(len(like), self.hparams.latent_dim), spread).to(like))

    def training_step(self, batch, batch_idx):
        real, (optimizer_g, optimizer_d) = batch[0], self.optimizers()
        with self.toggled_optimizer(optimizer_g):
            self.manual_backward(g_loss := self.loss(self.fakes(real), 1))
            if batch_idx % 2:  # the generator's gradients add up over two batches
                optimizer_g.step()
                optimizer_g.zero_grad()
        with self.toggled_optimizer(optimizer_d):
            self.manual_backward(d_loss := self.loss(real, 1) + self.loss(self.fakes(real).detach(), 0))
            optimizer_d.step()
            optimizer_d.zero_grad()
        self.log_dict({"g_loss": g_loss, "d_loss": d_loss})

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(self.fakes(batch[0]), 1), sync_dist=True)

    def test_step(self, batch, batch_idx):
        self.logger.experiment.add_image("test", self.fakes(batch[0])[0], batch_idx)
        self.log("test_loss", self.loss(batch[0], 1))

    def predict_step(self, batch, batch_idx):
        return self.fakes(batch[0])

    def configure_optimizers(self):
        parts = (self.generator, self.discriminator)
        return [torch.optim.Adam(part.parameters(), self.hparams.lr, self.hparams.betas) for part in parts]


class ImageSampler(L.Callback):
    def __init__(self, latent_dim: int = 4):
        self.z = torch.randn(1, latent_dim)

    def on_validation_epoch_end(self, trainer, module):
        trainer.logger.experiment.add_image("sample", module(self.z.to(module.device))[0], trainer.current_epoch)


if __name__ == "__main__":
    cli = LightningCLI()
