"""Sampling tokens for many rows at once, and having the recognizer judge them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_tasks.datamodules.handwriting.letters import LIFTED_OPENING
from lightning_tasks.datamodules.handwriting.tokens import END, FIRST_ANGLE, OPENING, PAD, VOCABULARY, WORD
from lightning_tasks.handwriting.config import TEMPERATURE
from lightning_tasks.handwriting.network import PenTransformer
from lightning_tasks.handwriting.recognizer import Recognizer, ctc_log_likelihoods, reads_as
from lightning_tasks.runtime import random_state

_STEPS_BETWEEN_LOOKS = 8  # at whether all rows have ended, which waits for the device
_OVERRUN = 2  # times the tokens of its recording, by which a text must be written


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


def opening_of(network: PenTransformer) -> tuple[int, ...]:
    return LIFTED_OPENING if network.config.monotonic else OPENING


def write_tokens(network: PenTransformer, text_ids: Tensor, pieces: Tensor, draws: Draws) -> Tensor:
    """Sample ``pieces`` words in each row, or letters for a monotonic network, in at most as many tokens as draws."""
    prompts = torch.tensor([opening_of(network)] * len(pieces), device=pieces.device)
    return sample(network, prompts, text_ids, draws.uniforms.shape[1], draws, Grammar(pieces))


@torch.no_grad()
def judged(network: PenTransformer, reader: Recognizer, tokens: Tensor, text_ids: Tensor, labels: Tensor) -> Tensor:
    """Return (N, 2) values: whether a row is whole and reads as its labels, and how likely both networks find it.

    The writer's part is its mean for a token, or the shortest scribble would win.
    """
    read, targets = reader(tokens), tokens[:, 1:]
    chosen = network(tokens[:, :-1], text_ids).float().log_softmax(dim=2).gather(2, targets[:, :, None])[:, :, 0]
    written = (chosen * (targets != PAD)).sum(dim=1) / (targets != PAD).sum(dim=1)
    is_right = reads_as(read, labels) & (tokens == END).any(dim=1)
    return torch.stack([is_right.to(written.dtype), written + ctc_log_likelihoods(read, labels)], dim=1)


def spelling_sums(
    network: PenTransformer, reader: Recognizer, recorded: Tensor, text_ids: Tensor, labels: Tensor
) -> dict[str, Tensor]:
    """Count the recordings that the recognizer reads correctly, and the texts whose first sample it reads correctly.

    All rows get the same draws, so that a score depends neither on the batches nor on the ranks.
    """
    length = min(_OVERRUN * recorded.shape[1], network.config.max_length)
    uniforms = torch.from_numpy(random_state.generator(0).random(length, "float32")).to(recorded.device)
    draws = Draws(uniforms.expand(len(recorded), -1), uniforms.new_full((len(recorded),), TEMPERATURE))
    written = write_tokens(network, text_ids, 1 + (recorded == WORD).sum(dim=1) // 2, draws)
    is_whole = (written == END).any(dim=1) & ((written != PAD).sum(dim=1) <= _OVERRUN * (recorded != PAD).sum(dim=1))
    return {
        "read": reads_as(reader(recorded), labels).sum(),
        "spelt": (reads_as(reader(written), labels) & is_whole).sum(),
    }
