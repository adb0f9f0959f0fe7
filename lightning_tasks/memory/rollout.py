"""Running the individuals of a population on tokenised prompts, many at a time.

Until the first update that can evict, all individuals have the same cache, so that part is computed once.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_tasks.memory.cache.attention import cache_shape, decoder_of, frequencies_for, is_long
from lightning_tasks.memory.cache.batch_cache import BatchCache
from lightning_tasks.memory.cache.layer_cache import CacheOptions
from lightning_tasks.memory.cache.measures import RunningStats
from lightning_tasks.memory.cache.policy import Policy


@dataclass(frozen=True)
class Request:
    """A prompt's tokens, and what to do after them."""

    tokens: Sequence[int]
    new_tokens: int = 1  # the most that are decoded greedily
    is_complete: Callable[[list[int]], bool] | None = None  # given the new tokens so far, says whether to stop
    forced: Sequence[int] = ()  # if there are any, their likelihood is measured, and nothing is decoded

    @property
    def horizon(self) -> int:
        """The largest number of tokens that the model is fed."""
        return len(self.tokens) + (len(self.forced) or self.new_tokens) - 1

    def continues(self, answer: list[int], token: int, stop_tokens: Collection[int]) -> bool:
        """Add the token to the answer unless it is a stop token, and return whether another is wanted."""
        if token in stop_tokens:
            return False
        answer.append(token)
        return len(answer) < self.new_tokens and not (self.is_complete is not None and self.is_complete(answer))


@dataclass
class Rollout:
    """A request's result. ``likelihood`` is the forced tokens' geometric mean, and ``usage`` is (layers, USAGE)."""

    tokens: list[int] = field(default_factory=list)
    likelihood: float = 0.0
    usage: np.ndarray = field(default_factory=lambda: np.empty(0))
    stats: dict[str, RunningStats] = field(default_factory=dict)


Row = tuple[Request, Rollout]


@dataclass
class Runner:
    """Runs requests on a model that ``use_our_attention`` has prepared, under a policy that may hold a population."""

    model: Any
    policy: Policy
    options: CacheOptions = field(default_factory=CacheOptions)
    batch_tokens: int = 32_768  # rows are batched until their prompts add up to this many tokens
    stop_tokens: Collection[int] = ()  # which end an answer, and are not part of it

    @torch.inference_mode()
    def run(self, requests: Sequence[Request], individuals: Sequence[int] = (0,)) -> list[list[Rollout]]:
        """Return each individual's rollout on each request."""
        self.policy.bind(*cache_shape(self.model.config))
        rollouts = [[Rollout() for _ in requests] for _ in individuals]
        for places, block in self._batches(requests, len(individuals)):
            alike: dict[tuple[int, int], list[Row]] = defaultdict(list)
            for place in places:
                request = requests[place]
                alike[len(request.tokens), len(request.forced)] += [(request, rollouts[n][place]) for n in block]
            with (
                torch.autocast(self.model.device.type, enabled=False),  # the model has a precision of its own
                frequencies_for(self.model, len(requests[places[0]].tokens)),
            ):
                self._run(alike.values(), [individuals[n] for n in block])
        return rollouts

    def _run(self, groups: Iterable[list[Row]], individuals: list[int]) -> None:
        """Fill in a batch's rollouts. Each group's rows have one length, and are by request, then by individual."""
        rows, caches, logits = [], [], []
        for group in groups:
            cache, hidden = self._prefill([request for request, _ in group[:: len(individuals)]], individuals)
            if group[0][0].forced:
                self._measure(cache, hidden, group)
            else:
                rows += group
                caches.append(cache)
                logits.append(self._logits(hidden[:, -1]))
        if rows:
            for cache in caches[1:]:
                caches[0].extend(cache)
            self._decode(caches[0], torch.cat(logits), rows)

    def _batches(self, requests: Sequence[Request], individuals: int) -> Iterator[tuple[list[int], range]]:
        """Yield requests of similar length, each time with as many individuals as fit."""
        sides = defaultdict(list)  # under LongRoPE, long and short prompts cannot share a pass
        for place in sorted(range(len(requests)), key=lambda place: -requests[place].horizon):
            sides[is_long(self.model.config, len(requests[place].tokens))].append(place)
        for waiting in sides.values():
            while waiting:
                rows = max(self.batch_tokens // requests[waiting[0]].horizon, 1)
                places, waiting = waiting[: max(rows // individuals, 1)], waiting[max(rows // individuals, 1) :]
                for first in range(0, individuals, rows):
                    yield places, range(first, min(first + rows, individuals))

    def _prefill(self, requests: list[Request], individuals: list[int]) -> tuple[BatchCache, Tensor]:
        """Return the cache and the hidden states that predict an answer. Rows are by request, then by individual."""
        device, horizon = self.model.device, max(request.horizon for request in requests)
        tokens = torch.tensor([[*request.tokens, *request.forced[:-1]] for request in requests], device=device)
        of_rows = torch.tensor(individuals * len(requests), device=device)
        # What is gathered may differ between individuals even while their caches do not.
        shares_prefix = len(individuals) > 1 and set(self.options.gathers) <= {"spectrum"}
        common = min(self.policy.common_tokens, len(requests[0].tokens) - 1) if shares_prefix else 0
        cache = BatchCache(self.policy, len(requests), self.options, horizon=horizon)
        if common:
            self._feed(cache, tokens[:, :common], 1)
        cache.select([row for row in range(len(requests)) for _ in individuals], of_rows)
        rest = tokens[:, common:].repeat_interleave(len(individuals), 0)
        return cache, self._feed(cache, rest, len(requests[0].forced) or 1)

    def _feed(self, cache: BatchCache, tokens: Tensor, last: int) -> Tensor:
        """Feed tokens in chunks, and return the hidden states of the ``last`` ones."""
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
        """Decode greedily. A finished row leaves the batch, so that its cache does not grow with the others."""
        while True:
            chosen, unfinished = logits.argmax(-1), []
            for row, ((request, rollout), token) in enumerate(zip(rows, chosen.tolist(), strict=True)):
                if request.continues(rollout.tokens, token, self.stop_tokens):
                    unfinished.append(row)
            if len(unfinished) < len(rows):
                _take_records(cache, rows, set(range(len(rows))) - set(unfinished))
                if not unfinished:
                    return
                cache.select(unfinished)
                rows, chosen = [rows[row] for row in unfinished], chosen[unfinished]
            logits = self._logits(self._feed(cache, chosen[:, None], 1)[:, -1])


def _take_records(cache: BatchCache, rows: list[Row], finished: Collection[int]) -> None:
    usage, stats = cache.usage(), cache.stats()
    for row in finished:
        rows[row][1].usage, rows[row][1].stats = usage[row], stats[row]
