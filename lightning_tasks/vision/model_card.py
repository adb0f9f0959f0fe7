"""The README.md of an exported folder: what the model is, how well it did, and how to run it."""

import re
from collections.abc import Mapping, Sequence

from torch import Tensor

from lightning_tasks import __version__
from lightning_tasks.core.intervals import share_interval

_MOST_CLASSES = 100
_COLUMNS = ("Class", "Images", "Precision", "Recall", "F1", "Average precision", "Threshold")
_CARD = """---
library_name: timm
pipeline_tag: image-classification
---

# An image classifier of {count:,} classes

A `{architecture}` of {parameters:,} parameters for images of {width} x {height} pixels, trained with lightning-tasks
{version}. It answers with these classes for any image, also for one that shows none of them.

```python
from transformers import pipeline

pipeline("image-classification", model="PATH/OF/THIS/FOLDER")("photo.jpg"{options})
```

`timm.create_model("local-dir:PATH/OF/THIS/FOLDER", pretrained=True)` and `lightning-tasks predict --from` open it too.
If it began from pretrained weights, their licence applies.

## Scores

{scores}
"""


def model_card(
    config: Mapping[str, object],
    shape: Sequence[int],
    parameters: int,
    validation: Mapping[str, Tensor],
    is_binary: bool,
) -> str:
    """Return the card, given timm's config.json and the tables of the validation that chose the weights."""
    classes = config["label_names"]
    assert isinstance(classes, list)
    return _CARD.format(
        count=len(classes),
        architecture=config["architecture"],
        parameters=parameters,
        height=shape[0],
        width=shape[1],
        version=__version__,
        options=', function_to_apply="sigmoid"' if is_binary else "",
        scores="\n".join(_scores(validation, classes)),
    )


def _scores(validation: Mapping[str, Tensor], classes: Sequence[str]) -> list[str]:
    if "counts" not in validation and "class_scores" not in validation:
        return ["These weights were not validated, and their probabilities are not calibrated."]
    table = validation["class_scores"].tolist() if "class_scores" in validation else []
    if "counts" in validation:
        labels, predicted, times = validation["counts"].unbind(1)
        images, right = int(times.sum()), int(times[labels == predicted].sum())
        low, high = share_interval(right / images, images)
        headline = f"Top-1 accuracy: **{right / images:.3f}** (95% interval {low:.3f} to {high:.3f}), on {images:,}"
    else:
        precisions = [row[4] for row in table if row[0]]
        headline = f"Mean average precision: **{sum(precisions) / max(len(precisions), 1):.3f}**, on the"
    chosen = (
        "the checkpoint and the calibration of the probabilities" if "temperature" in validation else "the checkpoint"
    )
    lines = [f"{headline} validation images. They also chose {chosen}, so expect a little less on new ones."]
    rows = sorted(zip(classes, table, strict=False), key=lambda pair: pair[1][3])[:_MOST_CLASSES]
    if rows:
        columns = _COLUMNS[: 1 + len(table[0])]
        lines += [
            "",
            f"The {len(rows)} classes with the lowest F1:" if len(table) > len(rows) else "By F1, the worst first:",
        ]
        lines += ["", f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"]
    for name, (count, *values) in rows:
        lines.append(f"| {_as_text(name)} | {count:,.0f} | {' | '.join(f'{value:.3f}' for value in values)} |")
    return lines


def _as_text(name: str) -> str:
    """Escape all that Markdown could take for markup."""
    return re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", " ".join(name.split()))
