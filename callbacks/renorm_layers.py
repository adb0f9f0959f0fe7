"""Batch renormalisation (Ioffe 2017, arXiv:1702.03275) in place of torch's BatchNorm layers."""

from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

M = TypeVar("M", bound=nn.Module)


class BatchRenorm(_BatchNorm):
    """In training ``y = weight * (r * (x - mean) / std + d) + bias``, for inputs of shape (N, C, ...).

    r and d, which carry no gradient, correct the batch's statistics towards the running ones within the limits
    rmax and dmax. At the initial limits it is BatchNorm, and its state dict is always BatchNorm's.
    """

    rmax: float = 1.0
    dmax: float = 0.0

    def set_renorm_limits(self, rmax: float, dmax: float, momentum: float | None = None) -> None:
        """Set the limits of r and d. ``BatchRenormSchedule`` finds a layer by this method."""
        self.rmax, self.dmax = rmax, dmax
        if momentum is not None:
            self.momentum = momentum

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"BatchRenorm takes (N, C, ...), not a tensor of shape {tuple(input.shape)}.")

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or self.running_mean is None or self.running_var is None or self.momentum is None:
            return super().forward(input)
        self._check_input_dim(input)
        with torch.no_grad():
            axes = [0, *range(2, input.dim())]
            variance, mean = torch.var_mean(input.to(self.running_var.dtype), axes, correction=0)
            running_std = (self.running_var + self.eps).sqrt()
            r = ((variance + self.eps).sqrt() / running_std).clamp(1 / self.rmax, self.rmax)
            d = ((mean - self.running_mean) / running_std).clamp(-self.dmax, self.dmax)
        if self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
        # r and d fold into the affine step, so torch's fused kernel does the rest.
        weight, bias = (r, d) if self.weight is None else (self.weight * r, self.weight * d)
        if self.bias is not None:
            bias = bias + self.bias
        return F.batch_norm(input, self.running_mean, self.running_var, weight, bias, True, self.momentum, self.eps)


def convert_batch_norm(module: M) -> M | BatchRenorm:
    """Replace every BatchNorm1d, 2d and 3d below ``module``, in place, by a BatchRenorm that shares its tensors.

    Subclasses, which may do more than normalise, and layers without running statistics are left as they are.
    """
    if isinstance(module, _BatchNorm) and type(module) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d):
        if not module.track_running_stats:
            return module
        layer = BatchRenorm(module.num_features, module.eps, module.momentum or 0.1, module.affine)
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            setattr(layer, name, getattr(module, name))
        return layer.train(module.training)
    for name, child in list(module.named_children()):
        setattr(module, name, convert_batch_norm(child))
    return module
