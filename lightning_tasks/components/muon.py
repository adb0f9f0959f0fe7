"""Muon for a network's hidden matrices and AdamW for the rest, as one optimiser.

torch's Muon takes nothing but matrices, and Lightning's automatic optimisation and our callbacks take one optimiser.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ADAM_RMS = 0.2  # of a typical AdamW update
_NORMUON_RMS, _NORMUON_RATE = 0.1825, 0.05  # KataGo's


class MuonAdamW(Optimizer):
    """Groups with ``muon: True`` take Nesterov steps made orthogonal, as large as AdamW's, so one lr suits both.

    A convolution counts as a matrix with a row for each output channel. ``ns_steps`` are the Newton-Schulz iterations.
    With ``normuon``, each row of a step is also divided by the root of its running mean square.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-8,
        ns_steps: int = 5,
        normuon: bool = False,
    ) -> None:
        settings = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "betas": betas, "eps": eps}
        super().__init__(params, settings | {"muon": False})
        self.defaults |= {"ns_steps": ns_steps, "normuon": normuon}  # not the groups', which a checkpoint replaces

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                if weights := [weight for weight in group["params"] if weight.grad is not None]:
                    (self._muon if group["muon"] else self._adamw)(weights, [w.grad for w in weights], group)
        return loss

    def _states(self, weights: list[Tensor], name: str, make: Callable[[Tensor], Tensor]) -> list[Tensor]:
        for weight in weights:
            if name not in self.state[weight]:
                self.state[weight][name] = make(weight)
        return [self.state[weight][name] for weight in weights]

    def _adamw(self, weights: list[Tensor], gradients: list[Tensor], group: dict[str, Any]) -> None:
        means, squares = (self._states(weights, name, torch.zeros_like) for name in ("exp_avg", "exp_avg_sq"))
        steps = self._states(weights, "step", lambda _: torch.zeros((), device="cpu"))
        settings = {key: group[key] for key in ("lr", "weight_decay", "eps")}
        settings |= dict(zip(("beta1", "beta2"), group["betas"], strict=True))
        # On a CPU foreach is a loop of small operations. Elsewhere the fused kernel would want the steps on the device.
        settings["fused" if _can_fuse(weights, means) else "foreach"] = True
        adamw(weights, gradients, means, squares, [], steps, amsgrad=False, maximize=False, **settings)

    def _muon(self, weights: list[Tensor], gradients: list[Tensor], group: dict[str, Any]) -> None:
        buffers = self._states(weights, "momentum_buffer", torch.zeros_like)
        torch._foreach_lerp_(buffers, gradients, 1 - group["momentum"])
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        by_shape = defaultdict(list)
        for weight, direction in zip(weights, torch._foreach_lerp(gradients, buffers, group["momentum"]), strict=True):
            by_shape[weight.shape].append((weight, direction.flatten(1)))
        for shape, pairs in by_shape.items():
            alike = [weight for weight, _ in pairs]
            updates = _orthogonalised(torch.stack([direction for _, direction in pairs]), self.defaults["ns_steps"])
            lr = group["lr"] * _ADAM_RMS * max(updates.shape[1:]) ** 0.5
            if self.defaults["normuon"]:
                updates, lr = self._with_even_rows(alike, updates), group["lr"] * _NORMUON_RMS
            torch._foreach_add_(alike, updates.reshape(-1, *shape).unbind(), alpha=-lr)

    def _with_even_rows(self, weights: list[Tensor], updates: Tensor) -> Tensor:
        """Rescale the rows as NorMuon does, so that each matrix ends with a root mean square of 1."""
        squares = self._states(weights, "normuon_v", lambda weight: weight.new_zeros(len(weight)))
        torch._foreach_lerp_(squares, updates.square().mean(dim=2).unbind(), _NORMUON_RATE)
        even = updates / (torch.stack(squares).sqrt() + 1e-8)[:, :, None]
        return even / even.square().mean(dim=(1, 2), keepdim=True).sqrt().clamp(min=1e-20)


def _can_fuse(weights: list[Tensor], states: list[Tensor]) -> bool:
    """Whether the fused kernel can be used. It needs all tensors laid out alike, which a loaded state may not be."""
    return all(
        weight.is_cpu and weight.stride() == state.stride() for weight, state in zip(weights, states, strict=True)
    )


def _orthogonalised(matrices: Tensor, steps: int = 5) -> Tensor:
    """Return (N, rows, columns) matrices with all singular values brought near 1."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if is_tall else matrices
    wide = wide / wide.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    wide = wide.bfloat16() if wide.is_cuda else wide  # most CPUs only emulate it
    linear, cubic, quintic = _NEWTON_SCHULZ
    for _ in range(steps):
        gram = wide @ wide.mT
        wide = torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), wide, beta=linear)
    return (wide.mT if is_tall else wide).to(matrices.dtype)
