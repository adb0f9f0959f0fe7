"""Where tokens take the pen, and which letter it is at, worked out on the device."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_tasks.datamodules.handwriting.tokens import (
    ANGLE_CENTRES,
    FIRST_ANGLE,
    PAD,
    RADIUS_CENTRES,
    VOCABULARY,
    WORD,
)

_UNIT = 1e-4  # positions are summed as whole numbers, which every device adds alike and in any precision
_WAVELENGTHS = (2.4, 1.2, 0.6, 0.3, 0.15)
_USUAL_MOVE = 0.06


class Pen(nn.Module):
    """Maps (N, T) tokens to their (N, T, 2) offsets and directions. Each of a point's two tokens gives one of them."""

    radii: Tensor
    directions: Tensor

    def __init__(self) -> None:
        super().__init__()
        radii, directions = np.zeros((VOCABULARY, 1), np.float32), np.zeros((VOCABULARY, 2), np.float32)
        radii[:FIRST_ANGLE, 0] = np.tile(RADIUS_CENTRES, 2)
        directions[FIRST_ANGLE:PAD] = np.column_stack([np.cos(ANGLE_CENTRES), np.sin(ANGLE_CENTRES)])
        self.register_buffer("radii", torch.from_numpy(radii), persistent=False)
        self.register_buffer("directions", torch.from_numpy(directions), persistent=False)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return the tokens' offsets, in whole units, and their directions."""
        directions = functional.embedding(tokens, self.directions)
        offsets = functional.embedding(tokens, self.radii) * functional.pad(directions, (0, 0, 1, 0))[:, :-1]
        return (offsets.float() / _UNIT).round().long(), directions


def waves(positions: Tensor) -> Tensor:
    """Encode (..., K) positions in whole units as (..., 10 K) sines and cosines."""
    phases = torch.cat([positions * (2 * torch.pi * _UNIT / length) for length in _WAVELENGTHS], dim=-1)
    return torch.cat([phases.sin(), phases.cos()], dim=-1)


def squashed(offsets: Tensor) -> Tensor:
    """Scale offsets to about size 1, also those of a long jump."""
    return 2 * torch.tanh(offsets * (_UNIT / _USUAL_MOVE / 2))


class TextWindow(nn.Module):
    """Monotonic attention: each token sees the letter that it is in, and that letter's two neighbours.

    The WORD tokens so far say which letter that is, so none can be skipped or come twice. A token is also given the
    pen's height, and how far it has gone in the letter.
    """

    def __init__(self, width: int, text_width: int) -> None:
        super().__init__()
        self.pen, self.from_text = Pen(), nn.Linear(3 * text_width, width)
        self.from_pen = nn.Linear(4 + 4 * len(_WAVELENGTHS), width)

    def forward(self, tokens: Tensor, text: Tensor, start: int = 0) -> Tensor:
        """Return what to add to the embeddings of the tokens from ``start`` on, given the embedded characters."""
        (offsets, directions), letters = self.pen(tokens), torch.arange(text.shape[1], device=tokens.device)
        places = ((tokens == WORD).long().cumsum(dim=1) // 2)[:, :, None]
        widths = ((places == letters) * offsets[:, :, :1]).sum(dim=1, keepdim=True)
        places, positions = places[:, start:], offsets.cumsum(dim=1)[:, start:]
        in_letter = positions[:, :, :1] - ((letters < places) * widths).sum(dim=2, keepdim=True)
        pen = [waves(in_letter), waves(positions[:, :, 1:]), squashed(offsets[:, start:]), directions[:, start:]]
        padded = functional.pad(text, (0, 0, 1, 1))
        windows = torch.cat([padded[:, :-2], text, padded[:, 2:]], dim=2)
        seen = (places == letters).to(text.dtype) @ windows
        return self.from_text(seen) + self.from_pen(torch.cat(pen, dim=2).to(text.dtype))
