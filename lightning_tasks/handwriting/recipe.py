"""The optimisers."""

from torch import nn
from torch.optim import AdamW, Optimizer

from lightning_tasks.components.muon import MuonAdamW
from lightning_tasks.handwriting.network import PenTransformer

_BETAS = (0.9, 0.99)
_EMBEDDING_LR = 5.0  # times the others', since embeddings start some ten times as large


def create_optimizer(network: PenTransformer, name: str, lr: float, weight_decay: float) -> Optimizer:
    """Return AdamW with weight decay on every weight, as in the original, or Muon, which decays only matrices."""
    if name == "adamw":
        return AdamW(network.parameters(), lr, _BETAS, weight_decay=weight_decay, foreach=True)
    hidden = [*network.transformer.h.parameters(), *(network.reader.layers.parameters() if network.reader else ())]
    matrices = [weight for weight in hidden if weight.dim() == 2]
    embeddings = [module.weight for module in network.modules() if isinstance(module, nn.Embedding)]
    others = set(network.parameters()) - {*matrices, *embeddings}
    groups = [
        {"name": "matrices", "params": matrices, "muon": True, "weight_decay": weight_decay},
        {"name": "embeddings", "params": embeddings, "lr": lr * _EMBEDDING_LR},
        {"name": "others", "params": [weight for weight in network.parameters() if weight in others]},
    ]
    return MuonAdamW(groups, lr, betas=_BETAS)
