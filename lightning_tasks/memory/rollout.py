"""Running members of a population on tokenised prompts, many at a time.

Until the first update that can evict, all members have the same cache, so that part of a prompt is computed once.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_tasks.memory.cache.attention import cache_shape, decoder_of, frequencies_for, is_long
from lightning_tasks.memory.cache.batch_cache import BatchCache
from lightning_tasks.memory.cache.layer_cache import CacheOptions
from lightning_tasks.memory.cache.policy import Policy
from lightning_tasks.memory.cache.running_stats import RunningStats


@dataclass(frozen=True)
class Request:
    """A prompt's tokens, and what to do after them.

    Args:
        tokens: The prompt.
        new_tokens: Decode so many greedily, at most.
        is_complete: Given the new tokens so far, whether to stop.
        forced: Decode nothing, and measure how likely these tokens are.
    """

    tokens: Sequence[int]
    new_tokens: int = 1
    is_complete: Callable[[list[int]], bool] | None = None
    forced: Sequence[int] = ()

    @property
    def horizon(self) -> int:
        """The most tokens that the model is fed."""
        return len(self.tokens) + (len(self.forced) or self.new_tokens) - 1

    def goes_on(self, answer: list[int], token: int, stop_tokens: Collection[int]) -> bool:
        """Add the token to the answer unless it is one that stops it, and say whether another is wanted."""
        if token in stop_tokens:
            return False
        answer.append(token)
        return len(answer) < self.new_tokens and not (self.is_complete is not None and self.is_complete(answer))


@dataclass
class Rollout:
    """``likelihood`` is the geometric mean of the forced tokens' probabilities, and ``usage`` is (layers, USAGE)."""

    tokens: list[int] = field(default_factory=list)
    likelihood: float = 0.0
    usage: np.ndarray = field(default_factory=lambda: np.empty(0))
    stats: dict[str, RunningStats] = field(default_factory=dict)


Row = tuple[Request, Rollout]


@dataclass
class Runner:
    """A model that uses our attention, under one policy.

    Args:
        model: See ``use_our_attention``.
        policy: With a population, or one set of parameters.
        options: For the caches.
        batch_tokens: Rows are batched until their prompts add up to so many tokens.
        stop_tokens: They end an answer, and are not part of it.
    """

    model: Any
    policy: Policy
    options: CacheOptions = field(default_factory=CacheOptions)
    batch_tokens: int = 32_768
    stop_tokens: Collection[int] = ()

    @torch.inference_mode()
    def run(self, requests: Sequence[Request], members: Sequence[int] = (0,)) -> list[list[Rollout]]:
        """For each member, its rollout on each request."""
        # Under LongRoPE, long and short prompts cannot share a pass.
        sides = defaultdict(list)
        for place, request in enumerate(requests):
            sides[is_long(self.model.config, len(request.tokens))].append(place)
        found: list[dict[int, Rollout]] = [{} for _ in members]
        for places in sides.values():
            with (
                torch.autocast(self.model.device.type, enabled=False),  # the model has a precision of its own
                frequencies_for(self.model, len(requests[places[0]].tokens)),
            ):
                for own, rollouts in zip(found, self._run([requests[n] for n in places], members), strict=True):
                    own.update(zip(places, rollouts, strict=True))
        return [[own[place] for place in range(len(requests))] for own in found]

    def _run(self, requests: Sequence[Request], members: Sequence[int]) -> list[list[Rollout]]:
        self.policy.bind(*cache_shape(self.model.config))
        rollouts = [[Rollout() for _ in requests] for _ in members]
        for places, block in self._batches(requests, len(members)):
            alike = defaultdict(list)
            for place in places:
                alike[len(requests[place].tokens), len(requests[place].forced)].append(place)
            rows: list[Row] = []
            caches, logits = [], []
            for group in alike.values():
                cache, hidden = self._prefill([requests[place] for place in group], [members[n] for n in block])
                new_rows = [(requests[place], rollouts[n][place]) for place in group for n in block]
                if new_rows[0][0].forced:
                    self._measure(cache, hidden, new_rows)
                else:
                    rows += new_rows
                    caches.append(cache)
                    logits.append(self._logits(hidden[:, -1]))
            if rows:
                for cache in caches[1:]:
                    caches[0].extend(cache)
                self._decode(caches[0], torch.cat(logits), rows)
        return rollouts

    def _batches(self, requests: Sequence[Request], members: int) -> Iterator[tuple[list[int], range]]:
        """Requests of similar length, each time with as many members as fit."""
        waiting = sorted(range(len(requests)), key=lambda place: -requests[place].horizon)
        while waiting:
            rows = max(self.batch_tokens // requests[waiting[0]].horizon, 1)
            places, waiting = waiting[: max(rows // members, 1)], waiting[max(rows // members, 1) :]
            for first in range(0, members, rows):
                yield places, range(first, min(first + rows, members))

    def _prefill(self, requests: list[Request], members: list[int]) -> tuple[BatchCache, Tensor]:
        """Rows are request by request, then member by member. The hidden states are those that predict an answer."""
        device, horizon = self.model.device, max(request.horizon for request in requests)
        tokens = torch.tensor([[*request.tokens, *request.forced[:-1]] for request in requests], device=device)
        own = torch.tensor(members * len(requests), device=device)
        # What is gathered may differ between members even while their caches do not.
        fractions = len(members) > 1 and set(self.options.gathers) <= {"spectrum"}
        common = min(self.policy.common_tokens, len(requests[0].tokens) - 1) if fractions else 0
        cache = BatchCache(self.policy, len(requests), self.options, horizon=horizon)
        if common:
            self._feed(cache, tokens[:, :common], 1)
        cache.select([row for row in range(len(requests)) for _ in members], own)
        rest = tokens[:, common:].repeat_interleave(len(members), 0)
        return cache, self._feed(cache, rest, len(requests[0].forced) or 1)

    def _feed(self, cache: BatchCache, tokens: Tensor, last: int) -> Tensor:
        """The hidden states of the last so many tokens."""
        positions = torch.tensor(cache.seen, device=tokens.device)[:, None]
        positions = positions + torch.arange(tokens.shape[1], device=tokens.device)
        kept: list[Tensor] = []
        for start in range(0, tokens.shape[1], self.options.chunk_size):
            chunk = slice(start, start + self.options.chunk_size)
            output = decoder_of(self.model)(
                input_ids=tokens[:, chunk], position_ids=positions[:, chunk], use_cache=False, batch_cache=cache
            )
            kept = [torch.cat([*kept, output.last_hidden_state[:, -last:]], 1)[:, -last:]]
        return kept[0]

    def _logits(self, hidden: Tensor) -> Tensor:
        return self.model.get_output_embeddings()(hidden).float()

    def _measure(self, cache: BatchCache, hidden: Tensor, rows: list[Row]) -> None:
        forced = torch.tensor([request.forced for request, _ in rows], device=hidden.device)
        likelihoods = self._logits(hidden).log_softmax(-1).gather(2, forced[..., None]).mean((1, 2)).exp()
        for (_, rollout), likelihood in zip(rows, likelihoods.tolist(), strict=True):
            rollout.likelihood = likelihood
        _take_records(cache, rows, range(len(rows)))

    def _decode(self, cache: BatchCache, logits: Tensor, rows: list[Row]) -> None:
        """A finished row leaves the batch, so that its cache does not grow for its neighbours' sake."""
        while True:
            chosen, going_on = logits.argmax(-1), []
            for row, ((request, rollout), token) in enumerate(zip(rows, chosen.tolist(), strict=True)):
                if request.goes_on(rollout.tokens, token, self.stop_tokens):
                    going_on.append(row)
            if len(going_on) < len(rows):
                _take_records(cache, rows, set(range(len(rows))) - set(going_on))
                if not going_on:
                    return
                cache.select(going_on)
                rows, chosen = [rows[row] for row in going_on], chosen[going_on]
            logits = self._logits(self._feed(cache, chosen[:, None], 1)[:, -1])


def _take_records(cache: BatchCache, rows: list[Row], finished: Collection[int]) -> None:
    usage, stats = cache.usage(), cache.stats()
    for row in finished:
        rows[row][1].usage, rows[row][1].stats = usage[row], stats[row]
