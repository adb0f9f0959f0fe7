"""Background covariances for 4D-Var that are made from states."""

import torch
from torch import Tensor

from lightning_tasks.lorenz.ensemble.localisation import Taper
from lightning_tasks.lorenz.ensemble.transform import anomalies

MOST_SITES = 5000  # the matrix is held whole, and factorised in each cycle
_FLOOR = 1e-3  # of an eigenvalue of the correlations


def covariance_of(members: Tensor, taper: Taper | None = None) -> Tensor:
    covariance = anomalies(members).T @ anomalies(members)
    if taper is None:
        return covariance
    points = torch.eye(taper.grid.points, dtype=members.dtype, device=members.device)
    return covariance * taper(points).tile(taper.grid.variables, taper.grid.variables)


def precision_of(covariance: Tensor) -> Tensor:
    """Its inverse, also where too few states or a wide taper on a ring have left it without one."""
    scales = covariance.diagonal().sqrt()
    scales = scales.clamp(min=1e-6 * scales.max())
    strengths, basis = torch.linalg.eigh(covariance / scales / scales[:, None])
    basis = basis / scales[:, None]
    return basis / strengths.clamp(min=_FLOOR) @ basis.T
