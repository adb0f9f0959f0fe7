"""Measuring how much cache a prompt used."""

from collections.abc import Sequence

import numpy as np

# Noted at each update. Without head budgets, a layer keeps as many tokens as pass in its most generous head.
UPDATE_METRICS = ("kept", "passing_per_head", "age")
USAGE = (
    "cache_size",  # tokens kept after the last update; without an update, all
    "mean_cache_size",  # tokens kept, averaged over the updates
    "final_cache_size",  # with the tokens that came after the last update
    "peak_cache_size",
    "passing",  # tokens that passed in the most generous head, averaged over the updates and the text's end
    "passing_per_head",  # tokens that passed in the average head
    "age",  # of the kept tokens, averaged over the updates
    "peak_bytes",  # of keys and values
    "state_bytes",  # of the positions and whatever else the policy holds beside them at that peak
)


def layer_usage(
    history: np.ndarray, updated_at: Sequence[int], seen: int, token_bytes: int, state_bytes: int
) -> np.ndarray:
    """Turn one layer's (rows, updates, UPDATE_METRICS) into (rows, USAGE). The given bytes are those of one token."""
    rows, updates, _ = history.shape
    if not updates:
        sizes = np.tile([seen] * 6 + [(seen - 1) / 2], (rows, 1))
    else:
        kept, counts, since = history[..., 0], history[..., :2], seen - updated_at[-1]
        final = kept[:, -1] + since
        peak = np.maximum((kept[:, :-1] + np.diff(updated_at)).max(1, initial=updated_at[0]), final)
        passing = (np.concatenate([counts, counts[:, -1:] + since], 1) if since else counts).mean(1)
        sizes = np.column_stack([kept[:, -1], kept.mean(1), final, peak, passing, history[..., 2].mean(1)])
    return np.column_stack([sizes, sizes[:, 3] * token_bytes, sizes[:, 3] * state_bytes])


def over_layers(usage: np.ndarray) -> dict[str, np.ndarray]:
    """Reduce (..., layers, USAGE) over the layers. Bytes are summed, and the other measures are averaged."""
    return {
        name: (np.sum if name.endswith("bytes") else np.mean)(usage[..., column], axis=-1)
        for column, name in enumerate(USAGE)
    }
