"""Labels for how much each token matters to each KV head, measured while the language model repeats the text.

That is KVzip's score (arXiv 2505.23416), weighted by what the value adds to the hidden state as in KVzap
(arXiv 2601.07891).
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_tasks.datamodules.memory.prompts import Prompt
from lightning_tasks.memory.cache.store import NewTokens, Store
from lightning_tasks.memory.language_model import without_middle
from lightning_tasks.memory.reading import Reader

_INSTRUCTION = "\n\nRepeat the previous context exactly."
# In tokens. The attention of a whole repeat is held, and small models lose their place in a longer one.
_LONGEST_TEXT = 512
_LEAST = 1e-9


@dataclass
class Labelled:
    """One text's (tokens, width) inputs and the (tokens, KV heads) logarithms of its labels, for each layer."""

    text: slice  # its place among the tokens; what a chat template or a start token puts before it is not labelled
    repeat: int  # the position at which the repeat begins
    inputs: list[Tensor] = field(default_factory=list)
    labels: list[Tensor] = field(default_factory=list)

    def attend(self, layer: int, tokens: NewTokens) -> Tensor:
        store, seen = Store.of(tokens.key, tokens.value, 0), len(tokens)
        attention = store.attention(tokens.query[:, :, self.repeat :], seen, tokens.scale, tokens.window)[0]
        weights = attention[..., self.text].amax(2) * _output_norms(tokens.part(self.text))
        self.inputs.append(tokens.inputs[0, self.text])
        self.labels.append(weights.amax(1).clamp(min=_LEAST).log().T)
        return store.attend(tokens.query, seen, tokens.scale, tokens.window)

    def targets(self) -> Tensor:
        """Return (layers, tokens, KV heads) targets: each label, plus the token's mean label above the text's.

        The head that a question needs is often not one that the repeat used, so what other heads want counts too.
        """
        labels = torch.stack(self.labels)
        return labels + labels.mean((0, 2), keepdim=True) - labels.mean()


def label(reader: Reader, prompt: Prompt) -> Labelled:
    """Label the tokens of a prompt's context. A long context loses its middle."""
    language = reader.language_model
    opening, text, closing = language.around(prompt, _INSTRUCTION)
    text = without_middle(text, min(_LONGEST_TEXT, (language.positions - len(opening) - len(closing)) // 2))
    tokens = [*opening, *text, *closing, *text]
    # The very first token draws the attention that has nowhere else to go, and its hidden state is like no other's.
    first = min(max(len(opening), 1), len(opening) + len(text) - 1)
    labelled = Labelled(slice(first, len(opening) + len(text)), len(opening) + len(text))
    reader.feed(labelled, [tokens], range(len(tokens)))
    return labelled


def _output_norms(tokens: NewTokens) -> Tensor:
    """Return the (KV heads, query heads of each, tokens) length of each value after the head's output projection."""
    (_, heads, _, size), values = tokens.query.shape, tokens.value[0].float()[:, None]
    projection = tokens.projection
    # GPT-2's is stored as (in, out).
    weight = projection.weight.T if isinstance(projection, torch.nn.Linear) else projection.weight
    parts = weight.float().reshape(len(values), heads // len(values), size, -1)
    return ((values @ (parts @ parts.mT)) * values).sum(-1).clamp(min=0).sqrt()
