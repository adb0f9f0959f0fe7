"""``model.compile``: a training step's forward pass and loss through ``torch.compile``."""

from collections.abc import Callable
from functools import cache
from typing import ParamSpec, TypeVar

import torch

from lightning_tasks.core.errors import RunFailed

P = ParamSpec("P")
T = TypeVar("T")


def compiled_if(is_wanted: bool, function: Callable[P, T]) -> Callable[P, T]:
    """Return the function, compiled if asked. It must be a plain function with the module among its arguments.

    So no module is wrapped: it keeps its state dict's keys, can be pickled, and evaluates batches of any size eagerly.
    """
    return _compiled(function) if is_wanted else function


@cache
def _compiled(function: Callable[P, T]) -> Callable[P, T]:
    from torch._dynamo.exc import BackendCompilerFailed, ShortenTraceback

    # On a GPU Inductor pads strides, with which torch 2.11 gives the Lorenz U-Net wrong gradients and no error.
    optimised = torch.compile(function, options={"comprehensive_padding": False})

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return optimised(*args, **kwargs)
        except (BackendCompilerFailed, ShortenTraceback) as error:
            reason = str(error).strip().partition("\n")[0][:200]
            raise RunFailed(
                f"model.compile: torch could not compile the step ({reason}). It needs a C++ compiler, and on a GPU "
                "Triton. Set it to false, which resumes the same run."
            ) from error

    return call
