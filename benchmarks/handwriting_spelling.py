"""How many of 100 common English words a run spells rightly, as read by TrOCR, which had no part in writing them.

    python benchmarks/handwriting_spelling.py RUN [--sheet sheet.png] [--candidates N] [--words "other words"]

It downloads microsoft/trocr-base-handwritten (1.3 GB). Each word is a picture of its own, and is right if the letters
that TrOCR reads are the word's, in either case. TrOCR knows English and forgives slips, so look at the sheet too.
"""

import argparse
import io
import json
from collections.abc import Iterator, Sequence

import torch
from PIL import Image
from transformers import RobertaTokenizer, VisionEncoderDecoderModel, ViTImageProcessor

import lightning_tasks as lt
from lightning_tasks.handwriting.config import Paper, Style
from lightning_tasks.handwriting.drawing import Page
from lightning_tasks.handwriting.plots import page_figure
from lightning_tasks.handwriting.writer import Word
from lightning_tasks.storage.figures import as_png

JUDGE = "microsoft/trocr-base-handwritten"
# No setting was chosen on these.
WORDS = """
are not can one all get man two may use boy few eye
this will when what life over give hand back down also week next
other after first every great woman story night month begin above learn
animal second better across office enough market policy figure listen father twenty
through against believe already general provide special picture brother evening quickly develop
movement language probably hospital evidence consider practice daughter industry thousand mountain exercise
including according knowledge statement yesterday operation determine structure newspaper treatment
conference collection discussion production television successful generation investment interview
additional department impossible understood appreciate everywhere background
"""


def picture(word: Word) -> Image.Image:
    page = Page([[word]], Paper(margin=1.5, color="black"))
    figure = page_figure((page.width, page.height), page.strokes, [], "black", page.paper.pen_width)
    return Image.open(io.BytesIO(as_png(figure, dpi=300))).convert("RGB")


@torch.no_grad()
def readings(words: Sequence[Word]) -> Iterator[str]:
    model = VisionEncoderDecoderModel.from_pretrained(JUDGE).eval()
    images, tokenizer = ViTImageProcessor.from_pretrained(JUDGE), RobertaTokenizer.from_pretrained(JUDGE)
    for start in range(0, len(words), 10):
        pixels = images(list(map(picture, words[start : start + 10])), return_tensors="pt").pixel_values
        yield from tokenizer.batch_decode(
            model.generate(pixels, max_new_tokens=10, use_cache=True), skip_special_tokens=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("--sheet", default="sheet.png")
    parser.add_argument("--candidates", type=int, default=Style.candidates)
    parser.add_argument("--words", default=WORDS)
    given = parser.parse_args()
    task, texts = lt.load(given.run), given.words.split()
    page = task.write(" ".join(texts), candidates=given.candidates, width=260)
    page.save(given.sheet, dpi=150)
    read = ["".join(filter(str.isalpha, text)).lower() for text in readings(page.words)]
    wrong = {text: found for text, found in zip(texts, read, strict=True) if found != text.lower()}
    unsure = [texts[number] for number in page.unsure]
    print(json.dumps({"words": len(texts), "right": len(texts) - len(wrong), "misread": wrong, "unsure": unsure}))


if __name__ == "__main__":
    main()
