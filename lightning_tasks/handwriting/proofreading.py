"""Using the recognizer on what the network writes, to choose among candidates and to score a model."""

import torch
from torch import Tensor

from lightning_tasks.datamodules.handwriting.letters import LIFTED_OPENING
from lightning_tasks.datamodules.handwriting.tokens import END, OPENING, PAD, WORD
from lightning_tasks.handwriting.config import TEMPERATURE
from lightning_tasks.handwriting.network import PenTransformer
from lightning_tasks.handwriting.recognizer import Recognizer, ctc_log_likelihoods, reads_as
from lightning_tasks.handwriting.sampling import Draws, Grammar, sample
from lightning_tasks.runtime import random_state

_OVERRUN = 2  # times the tokens of its recording, by which a text must be written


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
