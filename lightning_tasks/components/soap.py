"""SOAP: Adam in the eigenbasis of Shampoo's preconditioner (Vyas et al., 2024, arXiv:2409.11321).

A small network that fits exact data is held back by its conditioning and not by noise, and this is the cure for that.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_LONGEST_SIDE = 256  # a longer side of a matrix is not rotated
_FIRST_STEPS, _REFRESH_STEPS = 10, 20


class Soap(Optimizer):
    """Takes each real weight as a matrix with its first dimension as the rows.

    The bases follow the gradients' covariances by a step of power iteration now and then. No rotated step is larger
    than ``lr``, which it otherwise could be just after a basis has turned. A group's gradient is scaled to unit length,
    since one that shrinks by orders of magnitude would leave the running squares behind and stall the steps.
    """

    def __init__(
        self, params: Iterable[Any], lr: float, betas: tuple[float, float] = (0.95, 0.99), eps: float = 1e-8
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                with torch.no_grad(), torch.autocast(weights[0].device.type, enabled=False):
                    gradients = [weight.grad for weight in weights]
                    norm = torch.nn.utils.get_total_norm(gradients, foreach=True) + 1e-30
                    for weight, gradient in zip(weights, torch._foreach_div(gradients, norm), strict=True):
                        self._update(weight, gradient.reshape(len(weight), -1), group)
        return loss

    def _update(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state, (beta1, beta2) = self.state[weight], group["betas"]
        if not state:
            state.update(_first_state(gradient))
        step = state["steps"] = state["steps"] + 1
        for axis, rows in enumerate((gradient, gradient.T)):
            if (covariance := state.get(f"covariance_{axis}")) is not None:
                covariance.addmm_(rows, rows.T, beta=beta2)
                if step <= _FIRST_STEPS or step % _REFRESH_STEPS == 0:
                    state[f"basis_{axis}"], order = _refreshed(state[f"basis_{axis}"], covariance)
                    state["exp_avg_sq"] = state["exp_avg_sq"].index_select(axis, order)
        left, right = state.get("basis_0"), state.get("basis_1")
        back = [None if basis is None else basis.T for basis in (left, right)]
        mean = _rotated(state["exp_avg"].lerp_(gradient, 1 - beta1), left, right)
        square = state["exp_avg_sq"].lerp_(_rotated(gradient, left, right).square(), 1 - beta2)
        direction = _rotated((mean / square.sqrt().add_(group["eps"])).clamp_(-1, 1), *back)
        weight.sub_(direction.view_as(weight), alpha=group["lr"] * (1 - beta2**step) ** 0.5 / (1 - beta1**step))


def _first_state(gradient: Tensor) -> dict[str, Any]:
    state = {"steps": 0, "exp_avg": torch.zeros_like(gradient), "exp_avg_sq": torch.zeros_like(gradient)}
    for axis, size in enumerate(gradient.shape):
        if 1 < size <= _LONGEST_SIDE:
            state[f"covariance_{axis}"] = gradient.new_zeros(size, size)
            state[f"basis_{axis}"] = torch.eye(size, dtype=gradient.dtype, device=gradient.device)
    return state


def _refreshed(basis: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
    """Return a basis that is nearer to the covariance's eigenvectors, and which old vector each new one stems from."""
    stretched = covariance @ basis / (covariance.trace() + 1e-30) + 1e-9 * basis
    order = (stretched * basis).sum(dim=0).argsort(descending=True, stable=True)
    ordered = stretched.index_select(1, order)
    return torch.linalg.qr(ordered.cpu() if ordered.is_mps else ordered).Q.to(basis).contiguous(), order


def _rotated(matrix: Tensor, left: Tensor | None, right: Tensor | None) -> Tensor:
    matrix = matrix if left is None else left.T @ matrix
    return matrix if right is None else matrix @ right
