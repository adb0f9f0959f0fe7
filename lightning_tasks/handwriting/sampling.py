"""Drawing tokens for many rows at once, with cached keys and values."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_tasks.datamodules.handwriting.tokens import END, FIRST_ANGLE, PAD, VOCABULARY, WORD
from lightning_tasks.handwriting.network import PenTransformer

_STEPS_BETWEEN_LOOKS = 8  # at whether all rows have ended, which waits for the device


@dataclass(frozen=True)
class Draws:
    """Each row's own randomness, so that it does not depend on the others.

    Args:
        uniforms: (N, length) numbers from 0 to 1, of which place t chooses token t.
        temperatures: (N,). A row with 0 is greedy.
        top_k: Choose only among the N likeliest tokens.
    """

    uniforms: Tensor
    temperatures: Tensor
    top_k: int | None = None

    def choose(self, logits: Tensor, place: int) -> Tensor:
        if self.top_k is not None:
            logits = logits.masked_fill(logits < logits.topk(min(self.top_k, VOCABULARY)).values[:, -1:], -torch.inf)
        highest, likeliest = logits.max(dim=1, keepdim=True)
        weights = ((logits - highest) / self.temperatures[:, None].clamp(min=1e-6)).exp()
        cumulative = weights.cumsum(dim=1)
        drawn = (cumulative <= self.uniforms[:, place, None] * cumulative[:, -1:]).sum(dim=1, keepdim=True)
        drawn = drawn.clamp(max=VOCABULARY - 1)
        # Rounding could otherwise pick a token that has no weight.
        return torch.where((self.temperatures[:, None] > 0) & (weights.gather(1, drawn) > 0), drawn, likeliest)[:, 0]


class Grammar:
    """Allows only angle and radius in pairs, two WORD tokens between words, and END after the last word.

    Whether a word ends is the network's choice, and whether another follows is not: so no word can go missing.
    For a monotonic network the same holds of letters.
    """

    def __init__(self, words: Tensor) -> None:
        self._words_left = words.clone()
        allowed = torch.zeros(2, VOCABULARY, VOCABULARY, dtype=torch.bool)  # by the place's parity and the last token
        allowed[0, :, FIRST_ANGLE:PAD] = allowed[0, :FIRST_ANGLE, WORD] = True
        allowed[1, FIRST_ANGLE:PAD, :FIRST_ANGLE] = allowed[1, WORD, WORD] = True
        allowed[:, PAD : END + 1] = torch.arange(VOCABULARY) == PAD
        self._forbidden = ~allowed.to(words.device)

    def restrict(self, logits: Tensor, last: Tensor, place: int) -> Tensor:
        logits[:, WORD] = logits[:, END:].amax(dim=1)
        return logits.masked_fill(self._forbidden[place % 2, last], -torch.inf)

    def settle(self, chosen: Tensor, place: int) -> Tensor:
        if place % 2:
            return chosen
        self._words_left -= (ends_word := chosen == WORD).long()
        return chosen.masked_fill(ends_word & (self._words_left == 0), END)


@torch.no_grad()
def sample(
    network: PenTransformer,
    prompts: Tensor,
    text_ids: Tensor,
    length: int,
    draws: Draws | None = None,
    grammar: Grammar | None = None,
    stop_at_end: bool = True,
) -> Tensor:
    """Return (N, at most ``length``) tokens that begin with the (N, P) prompts. Without ``draws`` they are greedy."""
    caches, last, tokens = network.start(text_ids, length), prompts, [prompts]
    has_ended = torch.zeros_like(prompts[:, 0], dtype=torch.bool)
    for place in range(prompts.shape[1], length):
        logits = network.advance(last, caches).float()
        if grammar is not None:
            logits = grammar.restrict(logits, last[:, -1], place)
        chosen = logits.argmax(dim=1) if draws is None else draws.choose(logits, place)
        if grammar is not None:
            chosen = grammar.settle(chosen, place)
        tokens.append(last := chosen[:, None])
        has_ended |= chosen == END
        if stop_at_end and place % _STEPS_BETWEEN_LOOKS == 0 and has_ended.all():
            break
    return torch.cat(tokens, dim=1)
