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

    def muon_states(self, weights: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Return the momentum of these weights and, for NorMuon, the running mean square of each of their rows."""
        buffers, has_rows = states_of(self, weights, "momentum_buffer"), self.defaults["normuon"]
        return buffers, states_of(self, weights if has_rows else [], "normuon_v", lambda w: w.new_zeros(len(w)))

    def _adamw(self, weights: list[Tensor], gradients: list[Tensor], group: dict[str, Any]) -> None:
        means, squares = (states_of(self, weights, name) for name in ("exp_avg", "exp_avg_sq"))
        steps = states_of(self, weights, "step", lambda _: torch.zeros((), device="cpu"))
        settings = {key: group[key] for key in ("lr", "weight_decay", "eps")}
        settings |= dict(zip(("beta1", "beta2"), group["betas"], strict=True))
        # On a CPU foreach is a loop of small operations. Elsewhere the fused kernel would want the steps on the device.
        settings["fused" if _can_fuse(weights, means) else "foreach"] = True
        adamw(weights, gradients, means, squares, [], steps, amsgrad=False, maximize=False, **settings)

    def _muon(self, weights: list[Tensor], gradients: list[Tensor], group: dict[str, Any]) -> None:
        settings = group["lr"], group["weight_decay"], group["momentum"], self.defaults["ns_steps"]
        muon_update(weights, gradients, *self.muon_states(weights), *settings)


def states_of(
    optimizer: Optimizer, weights: list[Tensor], name: str, make: Callable[[Tensor], Tensor] = torch.zeros_like
) -> list[Tensor]:
    """Return one part of these weights' state in an optimiser, which ``make`` creates where it is missing."""
    states = [optimizer.state[weight] for weight in weights]
    for weight, state in zip(weights, states, strict=True):
        if state.get(name) is None:
            state[name] = make(weight)
    return [state[name] for state in states]


def muon_update(
    weights: list[Tensor],
    gradients: list[Tensor],
    buffers: list[Tensor],
    row_squares: list[Tensor],
    lr: Any,
    decay: Any,
    momentum: float,
    ns_steps: int,
    is_skipped: Tensor | None = None,
) -> None:
    """Take one step, with all matrices of one shape in one batch. ``lr`` and ``decay`` are numbers or tensors.

    If the boolean ``is_skipped`` is true, nothing changes, whatever the gradients are.
    """
    if is_skipped is not None:
        gradients = [buffer.where(is_skipped, gradient) for gradient, buffer in zip(gradients, buffers, strict=True)]
        lr = lr * ~is_skipped
    torch._foreach_lerp_(buffers, gradients, 1 - momentum)
    torch._foreach_mul_(weights, 1 - lr * decay)
    directions, by_shape = torch._foreach_lerp(gradients, buffers, momentum), defaultdict(list)
    for index, weight in enumerate(weights):
        by_shape[tuple(weight.shape)].append(index)
    for shape, alike in by_shape.items():
        updates = _orthogonalised(torch.stack([directions[index].flatten(1) for index in alike]), ns_steps)
        size = _ADAM_RMS * max(updates.shape[1:]) ** 0.5
        if row_squares:
            updates, size = _with_even_rows(updates, [row_squares[index] for index in alike], is_skipped), _NORMUON_RMS
        torch._foreach_sub_([weights[index] for index in alike], (updates * (lr * size)).reshape(-1, *shape).unbind())


def _with_even_rows(updates: Tensor, squares: list[Tensor], is_skipped: Tensor | None) -> Tensor:
    """Rescale the rows as NorMuon does, so that each matrix ends with a root mean square of 1."""
    latest = updates.square().mean(dim=2)
    latest = latest if is_skipped is None else torch.stack(squares).where(is_skipped, latest)
    torch._foreach_lerp_(squares, latest.unbind(), _NORMUON_RATE)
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
