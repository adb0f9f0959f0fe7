"""From scores to the slots of a cache that are kept."""

import torch
from torch import Tensor

FILLER = -1  # the index, and the position, of a slot that only fills a row up to the length of the batch's longest


def best_slots(scores: Tensor, is_token: Tensor, counts: Tensor | int) -> tuple[Tensor, bool]:
    """Each head's best tokens in time order, and whether rows had to be filled up. Of equal scores the newer wins.

    Args:
        scores: (rows, heads, tokens).
        is_token: The same shape, false for fillers.
        counts: How many each row keeps. A tensor costs the one wait for the device that the new length needs.
    """
    fewest, most = (counts, counts) if isinstance(counts, int) else torch.stack(counts.aminmax()).tolist()
    lowest = torch.finfo(scores.dtype).min
    ranked = scores.nan_to_num(lowest, torch.inf, lowest).where(is_token, -torch.inf)
    slots = scores.shape[-1] - 1 - ranked.flip(-1).argsort(dim=-1, descending=True, stable=True)[..., :most]
    if isinstance(counts, Tensor) and fewest < most:
        slots = slots.where(torch.arange(most, device=slots.device) < counts[:, None, None], FILLER)
    return slots.sort().values, fewest < most


def with_newest(scores: Tensor, count: int = 1) -> Tensor:
    """The same scores, with those of the newest tokens unbeatable."""
    scores = scores.clone()
    scores[..., max(scores.shape[-1] - count, 0) :] = torch.inf
    return scores
