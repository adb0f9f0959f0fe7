"""A step of ResNet-18 at 224 pixels on one thread, from JPEG files, beside a bare loop over timm's loader.

python benchmarks/vision_step.py [--batch-size 32] [--steps 2] [--rounds 3]
"""

import tempfile
from pathlib import Path

from made_up_data import make_photos
from side_by_side import Metrics, compare, original, start_on_one_thread
from timed_fit import timed_fit


def main() -> None:
    options = start_on_one_thread(__doc__, batch_size=32, steps=2)
    with tempfile.TemporaryDirectory() as photos:
        make_photos(Path(photos))

        def ours() -> Metrics:
            settings = {"model.name": "resnet18", "model.lr": 0.01, "stages": None, "trainer.accelerator": "cpu"}
            settings |= {"data.path": photos, "data.batch_size": options.batch_size, "data.image_size": 224}
            settings |= {"data.min_area": 0.08, "trainer.limit_val_batches": 0, "trainer.max_steps": 1 + options.steps}
            return {"images_per_s": timed_fit("vision.yaml", 1, settings)["samples_per_s"]}

        def bare() -> Metrics:
            figures = original(
                "vision.py", "--data", photos, "--batch-size", options.batch_size, "--steps", options.steps
            )
            return {"images_per_s": figures["resnet18_images_per_s"]}

        compare(ours, bare, options.rounds)


if __name__ == "__main__":
    main()
