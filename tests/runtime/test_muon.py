import pytest
import torch

from lightning_tasks.components.muon import MuonAdamW


def test_it_steps_as_torchs_muon_and_adamw_do():
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in ((24, 8), (24, 8), (8, 16), (5,))]
    ours, theirs = ([weight.clone().requires_grad_() for weight in start] for _ in range(2))
    optimizers = [
        MuonAdamW([{"params": ours[:3], "muon": True}, {"params": ours[3:]}], 0.01, weight_decay=0.1),
        torch.optim.Muon(theirs[:3], 0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[3:], 0.01, (0.9, 0.99), weight_decay=0.1, fused=True),
    ]
    for _ in range(5):
        for own, other in zip(ours, theirs, strict=True):
            own.grad = torch.randn_like(own)
            other.grad = own.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for first, own, other in zip(start, ours, theirs, strict=True):
        # torch's iterates in bfloat16.
        assert ((own - other).norm() / (other - first).norm()).item() == pytest.approx(0, abs=0.03)
    assert torch.equal(ours[3], theirs[3])
