"""The data of the three projects: noisy pictures of three shapes, augmented from all three global generators."""

import random

import lightning as L
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, random_split


class Pictures(Dataset):
    def __init__(self, size):
        self.labels = torch.arange(size) % 3
        shapes = torch.stack([torch.eye(4), torch.eye(4).flip(0), torch.ones(4, 4).tril()])
        self.images = shapes[self.labels, None] + 0.3 * torch.randn(size, 1, 4, 4)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.images[index], self.labels[index]


class Augmented(Dataset):
    def __init__(self, pictures):
        self.pictures = pictures

    def __len__(self):
        return len(self.pictures)

    def __getitem__(self, index):
        image, label = self.pictures[index]
        return image * random.uniform(0.8, 1.2) + np.random.normal(0, 0.1) + 0.1 * torch.randn_like(image), label


class Shapes(L.LightningDataModule):
    def __init__(self, batch_size: int = 8, shuffle: bool = False, num_workers: int = 0):
        super().__init__()
        self.save_hyperparameters()

    def setup(self, stage):
        self.train_set, self.val_set = random_split(Pictures(100), [84, 16])

    def loader(self, dataset, shuffle=False):
        workers = self.hparams.num_workers
        return DataLoader(
            dataset,
            batch_size=self.hparams.batch_size,
            shuffle=shuffle,
            num_workers=workers,
            persistent_workers=workers > 0,
        )

    def train_dataloader(self):
        return self.loader(Augmented(self.train_set), self.hparams.shuffle)

    def val_dataloader(self):
        return self.loader(self.val_set)

    test_dataloader = predict_dataloader = val_dataloader
