"""The figures of which tokens were kept, and of the score against the cache's size."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from lightning_tasks.datamodules.memory.prompts import Prompt
from lightning_tasks.memory.cache.attention import cache_shape
from lightning_tasks.memory.cache.layer_cache import Update
from lightning_tasks.memory.cache.policy import Policy
from lightning_tasks.memory.comparison import curves
from lightning_tasks.memory.evaluator import Evaluator, Metrics
from lightning_tasks.storage.figures import as_label, save_figure

_DROPPED, _KEPT, _UNJUDGED, _EVIDENCE = "#f1f1ee", "#1f4e8c", "#a9c3e3", "#d9480f"


def draw_kept_tokens(evaluator: Evaluator, policies: Mapping[str, Policy], prompt: Prompt, path: Path) -> Path:
    """Draw a panel for each policy, with a row for each layer and KV head and a column for each token."""
    language = evaluator.language_model
    pieces = [language.decode([token]) for token in language.request(prompt).tokens]
    layers, heads = cache_shape(language.config)
    evidence, height = _places_of(prompt.evidence or "".join(prompt.answers[:1]), pieces), 1.2 + min(layers / 20, 1.2)
    figure = Figure(figsize=(10, 0.7 + height * len(policies)), layout="constrained")
    panels = figure.subplots(len(policies), sharex=True, squeeze=False)[:, 0]
    for axes, (title, policy) in zip(panels, policies.items(), strict=True):
        last: dict[int, Update] = {}
        options = replace(evaluator.options, on_update=lambda update, last=last: last.update({update.layer: update}))  # type: ignore[misc]
        outcome = replace(evaluator, options=options).run(policy, [prompt])[0][0]
        states = np.full((layers, heads, len(pieces)), 2)
        for layer, update in last.items():
            states[layer, :, : update.seen] = 0
            for head, positions in enumerate(update.positions[0].cpu().numpy()):
                states[layer, head, positions[(positions >= 0) & (positions < len(pieces))]] = 1
        colours, extent = ListedColormap([_DROPPED, _KEPT, _UNJUDGED]), (-0.5, len(pieces) - 0.5, layers - 0.5, -0.5)
        axes.imshow(states.reshape(-1, len(pieces)), colours, vmin=0, vmax=2, aspect="auto", extent=extent)
        across = axes.get_xaxis_transform()
        axes.scatter(evidence, [1.04] * len(evidence), 30, _EVIDENCE, marker="v", transform=across, clip_on=False)
        mark = f", which scores {outcome.score:.2g}" if prompt.answers else ""
        answer = as_label(" ".join(outcome.text.split()), 50)
        axes.set_title(f'{title} answers "{answer}"{mark}', loc="left", fontsize=10, pad=10)
        axes.set(ylabel="layer", yticks=range(0, layers, -(-layers // 4)))
    panels[-1].set_xlabel(f"token of the prompt; each layer has a row for each of its {heads} KV heads")
    keys = {"kept": _KEPT, "dropped": _DROPPED, "came after the last update": _UNJUDGED}
    if evidence:
        keys["holds the answer"] = _EVIDENCE
    handles = [Patch(facecolor=colour, edgecolor="grey", label=label) for label, colour in keys.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False)
    return save_figure(figure, path)


def _places_of(wanted: str, pieces: list[str]) -> list[int]:
    """Return the tokens of a text's first occurrence, ignoring white space, which tokenizers place differently."""
    bare = [re.sub(r"\s", "", piece) for piece in (wanted, *pieces)]
    start, ends = "".join(bare[1:]).find(bare[0]), np.cumsum([len(piece) for piece in bare[1:]])
    if start < 0 or not bare[0]:
        return []
    return list(range(np.searchsorted(ends, start, "right"), np.searchsorted(ends, start + len(bare[0])) + 1))


def draw_curve(metrics: Metrics, prefixes: Sequence[str], title: str, path: Path) -> Path:
    """Draw the score against the bytes from what ``test`` has logged. The policy called ``title`` is in bold."""
    full_bytes, full_score = metrics["test/full/cache_bytes"], metrics["test/full/score"]
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.axhline(full_score, color="grey", linestyle=":", linewidth=1)
    axes.plot(full_bytes / 1e6, full_score, "*", color="black", markersize=12, label="full cache")
    for number, ((name, points), marker) in enumerate(zip(curves(metrics, prefixes, title).items(), cycle("osD^v<>P"))):
        sizes, scores, errors = np.transpose(sorted((at["bytes"], at["score"], at["score_error"]) for at in points))
        style: dict[str, Any] = {"linewidth": 1, "markersize": 4} if number else {"linewidth": 2.5, "zorder": 3}
        axes.errorbar(sizes / 1e6, scores, errors, marker=marker, elinewidth=0.8, label=name, **style)
    axes.set(xscale="log", xlabel="MB of a pruned context, with all that the policy holds", ylabel="score")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())
    axes.set_ylim(-0.03, 1.03)
    axes.grid(alpha=0.25)
    figure.legend(loc="outside right upper", frameon=False)
    return save_figure(figure, path)
