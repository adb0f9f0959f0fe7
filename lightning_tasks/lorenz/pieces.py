"""Bounding the memory of a network's hidden layers on a large grid, which are far larger than the states."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

LARGE_GRID = 8192  # points
_POINTS_AT_ONCE = 32_768
_POINTS_IN_CACHE = 8192
Step = Callable[[Tensor], Tensor]


def in_pieces(step: Step, states: Tensor, points: int, weights: Iterable[Tensor]) -> Tensor:
    """Apply a step with these ``weights``, which treats each state alone and draws nothing at random.

    On a CPU a large grid's states go through it a few at a time. Their hidden layers are then not kept, but computed
    again in the backward pass. Without gradients any large batch is cut up, so that its layers stay in the cache. A
    compiled step is left whole.
    """
    if torch.compiler.is_compiling() or not states.is_cpu or not points:
        return step(states)
    if not torch.is_grad_enabled() and len(states) * points > 2 * _POINTS_IN_CACHE:
        return torch.cat([step(part) for part in states.split(max(_POINTS_IN_CACHE // points, 1))])
    if points < LARGE_GRID:
        return step(states)
    trained = [weight for weight in weights if weight.requires_grad]
    return _Recomputed.apply(step, max(_POINTS_AT_ONCE // points, 1), states, *trained)


class _Recomputed(torch.autograd.Function):
    """Unlike torch's checkpoint it builds no graph in the forward pass, whose many small nodes fragment the heap."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(context: Any, step: Step, size: int, states: Tensor, *weights: Tensor) -> Tensor:
        context.step, context.size, context.weights = step, size, weights
        context.save_for_backward(states)
        return torch.cat([step(part) for part in states.split(size)])

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (states,), weights = context.saved_tensors, context.weights
        of_states, of_weights = torch.empty_like(states), [torch.zeros_like(weight) for weight in weights]
        for start in range(0, len(states), context.size):
            part = slice(start, start + context.size)
            # Autocast's cached casts of the weights would belong to another piece's graph, or to none.
            torch.clear_autocast_cache()
            with torch.enable_grad():
                following = context.step(given := states[part].detach().requires_grad_())
            of_states[part], *found = torch.autograd.grad(following, [given, *weights], gradient[part])
            for total, more in zip(of_weights, found, strict=True):
                total += more
        return None, None, of_states, *of_weights
