"""neuraloperator's FNO and SFNO and a plain U-Net, each trained in a bare loop for a given CPU time."""

import math
import time

import torch
from torch import Tensor, nn

from benchmarks.pdes.data import Data, is_sphere

RATES = (1e-3, 3e-3, 1e-2)
_BATCH, _LATE_LEADS, _LATE_FRACTION = 8, 4, 0.2


class UNet(nn.Module):
    """Two convolutions on each side of each of three halvings. It wraps round wherever the grid does."""

    def __init__(self, variables: int, dimensions: int, is_on_sphere: bool) -> None:
        super().__init__()
        convolution, widths = (nn.Conv1d, nn.Conv2d)[dimensions - 1], [32 // dimensions * 2**n for n in range(4)]

        def padded(given: int, width: int) -> list[nn.Module]:
            if is_on_sphere:
                return [nn.CircularPad2d((1, 1, 0, 0)), convolution(given, width, 3, padding=(1, 0)), nn.GELU()]
            return [convolution(given, width, 3, padding=1, padding_mode="circular"), nn.GELU()]

        def block(given: int, width: int) -> nn.Module:
            return nn.Sequential(*padded(given, width), *padded(width, width))

        self.down = nn.ModuleList(map(block, [variables, *widths], widths))
        self.up = nn.ModuleList(block(3 * width, width) for width in widths[-2::-1])
        self.pool, self.head = (nn.AvgPool1d, nn.AvgPool2d)[dimensions - 1](2), convolution(widths[0], variables, 1)
        if dimensions == 2:
            self.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        skipped = []
        for block in self.down[:-1]:
            skipped.append(x := block(x))
            x = self.pool(x)
        x = self.down[-1](x)
        for block in self.up:
            x = block(torch.cat([nn.functional.interpolate(x, scale_factor=2), skipped.pop()], dim=1))
        return self.head(x)


class Residual(nn.Module):
    """Adds a network's output to the state, in units of each variable's usual change."""

    def __init__(self, network: nn.Module, change: Tensor) -> None:
        super().__init__()
        self.network, self.change = network, change

    def forward(self, states: Tensor) -> Tensor:
        return states + self.change * self.network(states)


def create(name: str, system: str, train: Tensor) -> nn.Module:
    variables, dimensions = train.shape[2], train.dim() - 3
    if name == "unet":
        network: nn.Module = UNet(variables, dimensions, is_sphere(system))
    else:
        from neuralop.models import FNO, SFNO

        modes = (16, 32) if is_sphere(system) else (64,) if dimensions == 1 else (20, 20)
        network = (SFNO if is_sphere(system) else FNO)(modes, variables, variables, 32 if dimensions == 1 else 24)
    return Residual(network, train.diff(dim=1).std([0, 1, *range(3, train.dim())], keepdim=True)[0])


def trained(name: str, data: Data, rate: float, seconds: float) -> nn.Module:
    """Train by AdamW under a cosine, on single steps and for the last fifth of the time on rollouts."""
    torch.manual_seed(0)
    model = create(name, data.system, train := data["train"])
    optimizer, start = torch.optim.AdamW(model.parameters(), rate, (0.9, 0.99), foreach=True), time.process_time()
    while (done := (time.process_time() - start) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = rate * min(done / 0.02, (1 + math.cos(math.pi * done)) / 2)
        leads = _LATE_LEADS if done > 1 - _LATE_FRACTION else 1
        members, times = torch.randint(len(train), (_BATCH,)), torch.randint(train.shape[1] - leads, (_BATCH,))
        states, errors = train[members, times], []
        for lead in range(1, leads + 1):
            states = model(states)
            errors.append(((states - train[members, times + lead]).square() * data.areas).mean())
        optimizer.zero_grad()
        torch.stack(errors).mean().sqrt().backward()  # as neuraloperator's own loss, it is a norm and not its square
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return model.eval()
