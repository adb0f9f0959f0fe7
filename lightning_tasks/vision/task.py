"""The LightningModule that connects an image classifier, its criterion and its optimiser."""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_tasks.callbacks.stages import Stages
from lightning_tasks.components.means import TrainingMeans
from lightning_tasks.components.modes import at_least_float32, in_evaluation_mode
from lightning_tasks.components.task import GradientTask, Scores
from lightning_tasks.core.config import takes
from lightning_tasks.core.errors import SettingError, require_extra
from lightning_tasks.datamodules.vision.module import VisionDataModule
from lightning_tasks.datamodules.vision.spec import ServedImages, VisionRequirements, VisionSpec
from lightning_tasks.loggers.media_log import log_figure, log_histograms
from lightning_tasks.loggers.metrics_log import log_agreed
from lightning_tasks.runtime import internals, random_state, ranks
from lightning_tasks.runtime.hooks import Exportable, parameter_count
from lightning_tasks.runtime.loader import Slot
from lightning_tasks.vision import optimizers, tables
from lightning_tasks.vision.classifier import Classifier
from lightning_tasks.vision.config import VisionConfig
from lightning_tasks.vision.exportable import exportable_of
from lightning_tasks.vision.given_images import GivenImage, Prediction, predictions
from lightning_tasks.vision.losses import BinaryCrossEntropy, as_rows, top_hits
from lightning_tasks.vision.metrics import (
    Outcomes,
    calibrated,
    jackknife_parts,
    mistakes_in,
    summary_of,
    temperature_of,
    thumbnails,
)
from lightning_tasks.vision.mixing import mixed
from lightning_tasks.vision.network import embeddings_of
from lightning_tasks.vision.original import read_saved_classifier

Batch = Sequence[Any]  # images, and labels or for predict paths
_MIXING = 7  # among the purposes that random draws are keyed by
_OF_THE_BACKBONE = ("name", "network_args", "mean", "std", "weight_standardization", "channels_last", "flip_average")


class VisionTask(GradientTask):
    """An image classifier. A batch is uint8 or normalised float (N, C, H, W) images, and (N,) labels.

    With several labels for an image, the labels are (N, classes) rows of 0 and 1.
    """

    config: VisionConfig
    spec: VisionSpec
    headline_metrics = ("top1", "top5", "map")
    share_metrics = ("top1", "top5", "map", "f1", "balanced_accuracy")
    predictions_name = "predictions.csv"
    writing_predictions = staticmethod(tables.writing_table)
    _workload = "vision"
    _means: TrainingMeans

    @takes(VisionConfig, VisionSpec)
    def __init__(self, config: VisionConfig, spec: VisionSpec | None = None) -> None:
        require_extra("vision", "VisionTask")
        saved = None if config.init_from is None else read_saved_classifier(config.init_from, config.init_weights)
        classifier = Classifier(config, spec, saved)
        super().__init__(classifier.config, classifier.spec, started_from=saved)
        self._classifier, self.initial_weights = classifier, classifier.weights_name
        self.network, self.criterion, self.normalize = classifier.network, classifier.criterion, classifier.normalize
        self._trainable = {key for key, weight in self.network.named_parameters() if weight.requires_grad}
        self._means = TrainingMeans(["loss", "top1", "top5"])
        self._outcomes, self._batch_index = Outcomes(), 0
        self.thresholds: Tensor | None = None  # with several labels, the probability from which each class counts
        self.temperature = 1.0  # by which the logits are divided, so that the probabilities are calibrated
        self.last_validation: dict[str, Tensor] = {}
        self._take_choices({} if saved is None else saved.choices)
        self.settings_changed()

    @property
    def classes(self) -> list[str]:
        """The name of each label."""
        return self._classifier.class_names()

    def forward(self, images: Tensor) -> Tensor:
        """Return the network's outputs, which are logits, or embeddings under a margin criterion."""
        if self.config.cache_features and images.dim() == 2:  # they are the backbone's features
            return self._classifier.only_head().forward(images)
        outputs = self.network(self._classifier.prepare(images))
        if self.config.flip_average and not self.criterion.training:
            outputs = (outputs + self.network(self._classifier.prepare(images.flip(-1)))) / 2
        return outputs

    def embeddings(self, images: Tensor) -> Tensor:
        """Return the (N, width) features that the head is given."""
        views = [images, images.flip(-1)] if self.config.flip_average else [images]
        return torch.stack([embeddings_of(self.network, self._classifier.prepare(view)) for view in views]).mean(dim=0)

    def logits(self, images: Tensor) -> Tensor:
        """Return a score for each class, under any criterion."""
        outputs = self(images)
        with torch.autocast(self.device.type, enabled=False):
            return self.criterion.logits(at_least_float32(outputs))

    @overload
    def predict(self, images: GivenImage) -> Prediction: ...  # type: ignore[overload-overlap]
    @overload
    def predict(self, images: Iterable[GivenImage]) -> list[Prediction]: ...

    @torch.no_grad()
    def predict(self, images: Any) -> Prediction | list[Prediction]:
        """Return the label and the calibrated probabilities of a path or a PIL image, or of each in a list."""

        def probabilities_of(batch: Tensor) -> Tensor:
            with in_evaluation_mode(self):
                return self._probabilities(self.logits(batch.to(self.device)) / self.temperature).cpu()

        return predictions(images, probabilities_of, self.spec, self.classes, self.thresholds)

    def describe(self) -> str:
        return f"{self._classifier.name}, {parameter_count(self):,} parameters, {len(self.classes):,} classes"

    def settings_changed(self) -> None:
        self.criterion.smoothing, head = self.config.label_smoothing, self._classifier.head_weights()
        for key, weight in self.network.named_parameters():
            if key in self._trainable and key not in head:
                weight.requires_grad_(not self.config.freeze_backbone)

    def check_data(self, datamodule: Any, stage: str) -> None:
        """Raise before training if the optimiser's settings or ``cache_features`` cannot work."""
        if stage != "fit":
            return
        if isinstance(self.config.optimizer, str):
            optimizers.create_optimizer(self.config, [{"params": [nn.Parameter(torch.zeros(2, 2))]}])
        if self.config.layer_decay:
            optimizers.decayed_by_layer([], self.network, 1, 1)
        if self.config.cache_features and not isinstance(datamodule, VisionDataModule):
            raise SettingError("cache_features", "needs a VisionDataModule. Leave it out.")

    def data_requirements(self) -> VisionRequirements:
        backbone = self._frozen_embeddings if self.config.cache_features else None
        return replace(self._classifier.requirements(), backbone=backbone, backbone_identity=self._backbone_identity)

    def adapt_to(self, spec: Any, stage: str) -> None:
        if isinstance(spec, ServedImages):
            self._classifier.adapt_to(spec, stage)
            self._follow_classifier()
            if stage == "fit" and self.config.cache_features:
                self._classifier.only_head()  # a backbone such as DINOv2 has had none until now

    def unused_settings(self, stage: str) -> dict[str, str]:
        unused = self._classifier.unused_settings() | super().unused_settings(stage)
        if stage in ("validate", "test"):
            unused["outputs"] = "only predict writes them"
        if stage != "fit":
            return unused
        if not (self.config.mixup_alpha or self.config.cutmix_alpha):
            unused["mix_prob"] = "model.mixup_alpha and cutmix_alpha are 0"
        lacking = [key for key in ("momentum", "weight_decay") if not optimizers.has_argument(self.config, key)]
        return unused | dict.fromkeys(lacking, "model.optimizer has no such argument")

    def better_monitor(self) -> tuple[str, Literal["min", "max"]] | None:
        """Choose mean average precision for multi-label data, where top-1 says little about rare classes."""
        return ("val/map", "max") if self.spec.multi_label else None

    def create_optimizer(self) -> Optimizer:
        config, head = self.config, self._classifier.head_weights()
        weights = {key: w for key, w in self.network.named_parameters() if key in self._trainable or w.requires_grad}
        groups = optimizers.parameter_groups(config, weights, head, list(self.criterion.parameters()))
        if config.layer_decay:
            groups = optimizers.decayed_by_layer(groups, self.network, config.lr, config.layer_decay)
        if str(config.optimizer).lower() == optimizers.MUON_ADAMW:
            groups = optimizers.split_for_muon(groups, self.network)
        return optimizers.create_optimizer(config, groups)

    def on_train_start(self) -> None:
        super().on_train_start()
        self._take_choices(self.last_validation)  # those of the starting weights are about to be out of date
        self._classifier.set_training_modes(self.config.freeze_backbone)

    def on_train_epoch_start(self) -> None:
        self._classifier.set_training_modes(self.config.freeze_backbone)
        if isinstance(data := internals.datamodule_of(self.trainer), VisionDataModule):  # a stage may resize the images
            self.spec = self._classifier.spec = self.spec.changed(preprocessing=asdict(data.preprocessing))
        if self.config.histograms:
            log_histograms(self.trainer, {f"model/{key}": value for key, value in self.network.state_dict().items()})

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        images, targets = self.normalize(batch[0]), batch[1]
        if self.config.mixes:
            slot = self.slot(batch_idx)
            random = random_state.generator(random_state.run_seed(), _MIXING, *slot.key)
            images, targets = mixed(images, self._rows(targets), self.config, random, not slot.draws_by_rank)
        if batch_idx == 0 and images.dim() > 2:
            self._draw_first_batch(images, targets)
        if self.criterion.loss is None:  # so that a stage which switches mixing off needs no other graph
            targets = self._rows(targets)
        loss, sums = self.compiler.call(VisionTask._training_score, self, images, targets)
        self._means.add(sums, len(images))
        return loss

    def on_validation_batch_start(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._batch_index = batch_idx

    on_test_batch_start = on_validation_batch_start

    def score_batch(self, batch: Batch) -> Scores:
        images, labels = batch[0], self._labels(batch[1])
        outputs = self(images)
        loss, logits = self._score(outputs, batch[1])
        if self.wants_parts:
            self._add_each_image(outputs, batch[1])
        if self.scored_split in ("val", "test"):
            self._outcomes.add(self._batch_index, logits, labels, self._is_binary)
        mass, (top1, top5) = torch.ones_like(loss) * self.criterion.mass(labels), top_hits(logits, labels)
        return {"loss": loss * mass, "mass": mass, "top1": top1, "top5": top5}, len(labels)

    def compute_metrics(self, sums: dict[str, float], count: float) -> dict[str, float]:
        return {"loss": sums["loss"] / sums["mass"], "top1": sums["top1"] / count, "top5": sums["top5"] / count}

    def predict_step(self, batch: Batch | Tensor, batch_idx: int = 0) -> dict[str, Any]:
        """Return each image's ``label`` and ``probability`` or its ``embedding``, and its ``path`` if known."""
        images, *rest = [batch] if isinstance(batch, Tensor) else batch
        found: dict[str, Any] = {"path": list(rest[0])} if rest and not isinstance(rest[0], Tensor) else {}
        if self.config.outputs == "embeddings":
            return found | {"embedding": self.embeddings(images).float() if len(images) else torch.empty(0, 0)}
        return found | self._labelled(images, self.temperature, self.thresholds)

    def predict_held_out(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        """Add each image's ``true_label``. No thresholds or temperature are used, as these images have chosen them."""
        data, (images, targets) = internals.datamodule_of(self.trainer), batch[:2]
        paths = [""] * len(images)
        if isinstance(data, VisionDataModule):
            paths = data.names_at("validate", data.scored_positions(Slot(0, batch_idx, 0, 1), len(images)))
        truth = tables.labelled(self._rows(targets), self.classes, self.spec.multi_label, None)["label"]
        return {"path": paths, "true_label": truth} | self._labelled(images, 1, None)

    def format_results(self, results: Mapping[str, float]) -> str:
        text, scores = super().format_results(results), self.last_validation.get("class_scores")
        return text if scores is None else f"{text}\n\n{tables.format_classes(scores, self.classes)}"

    def write_tables(self, datamodule: Any, stage: str, folder: Path) -> list[Path]:
        data = datamodule if isinstance(datamodule, VisionDataModule) else None
        return tables.write_tables(self.last_validation, self.classes, data, stage, folder)

    def draw_figures(self, datamodule: Any, folder: Path) -> list[Path]:
        """Draw the confusion matrix and the worst mistakes of the last validation."""
        from lightning_tasks.vision.plots import draw_confusion, draw_mistakes

        if "counts" not in (found := self.last_validation):
            return []
        if "positions" in found and isinstance(datamodule, VisionDataModule):
            worst = found | {"images": thumbnails(datamodule.pictures_at("validate", found["positions"].tolist()))}
        else:
            worst = mistakes_in(self._judged(datamodule.val_dataloader()))
        return [
            draw_confusion(found["counts"], self.classes, folder / "confusion.png"),
            draw_mistakes(worst, self.classes, folder / "mistakes.png"),
        ]

    def exportable(self) -> Exportable:
        return exportable_of(self._classifier, self.last_validation | self._choices, self.config.flip_average)

    def training_state(self) -> dict[str, Any]:
        return {"last_validation": self.last_validation}

    def load_training_state(self, state: dict[str, Any], settings: Mapping[str, Any]) -> None:
        self.take_results({"vision": state})
        self._classifier.resume(VisionSpec(**settings["spec"]))
        self._follow_classifier()

    def take_results(self, entry: dict[str, Any]) -> None:
        """Take over a checkpoint's last validation, for ``draw_figures``, and what that has chosen."""
        self.last_validation = entry.get("vision", {}).get("last_validation", {})
        self._take_choices(self.last_validation)

    def _take_choices(self, validation: Mapping[str, Tensor]) -> None:
        self.thresholds, self.temperature = validation.get("thresholds"), float(validation.get("temperature", 1))

    @property
    def _choices(self) -> dict[str, Tensor]:
        chosen = {} if self.thresholds is None else {"thresholds": self.thresholds}
        return chosen | ({} if self.temperature == 1 else {"temperature": torch.tensor(self.temperature)})

    @property
    def _is_binary(self) -> bool:
        return self.spec.multi_label or isinstance(self.criterion, BinaryCrossEntropy)

    def _follow_classifier(self) -> None:
        """Take over the classifier's spec and criterion, which it may have replaced."""
        self.spec, self.criterion = self._classifier.spec, self._classifier.criterion
        self.criterion.smoothing = self.config.label_smoothing

    @torch.no_grad()
    def _judged(self, loader: Any) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield the uint8 images, labels and probabilities of each batch of a validation loader, on the CPU."""
        for images, targets, *_ in loader:
            if len(images):
                probabilities = self._probabilities(self.logits(images := images.to(self.device)) / self.temperature)
                yield self.normalize.undo(images).cpu(), self._labels(targets).cpu(), probabilities.cpu()

    @torch.no_grad()
    def _frozen_embeddings(self, images: Tensor) -> Tensor:
        with in_evaluation_mode(self.network):
            return self.embeddings(images.to(self.device))

    def _backbone_identity(self) -> object:
        """Return all that its features depend on, with a checksum of each of its weights."""
        head, weights = self._classifier.head_weights(), self.network.state_dict()
        sums = {key: zlib.crc32(_bytes_of(weight)) for key, weight in weights.items() if key not in head}
        settings = {key: value for key, value in self.config.plain().items() if key in _OF_THE_BACKBONE}
        return sums, settings, self.trainer.precision, self.config.network and repr(self.network)

    def _labelled(self, images: Tensor, temperature: float, thresholds: Tensor | None) -> dict[str, Any]:
        probabilities = self._probabilities(self.logits(images) / temperature if len(images) else torch.empty(0, 1))
        found = tables.labelled(probabilities, self.classes, self.spec.multi_label, thresholds)
        if self.config.outputs == "probabilities":
            found |= {"probabilities": probabilities, "classes": self.classes}
        return found

    def _labels(self, targets: Tensor) -> Tensor:
        return targets if targets.dim() == 1 or self.spec.multi_label else targets.argmax(dim=1)

    def _probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self._is_binary else logits.softmax(dim=1)

    def _rows(self, targets: Tensor) -> Tensor:
        return as_rows(targets, self.normalize.scale.new_empty(len(targets), self._classifier.class_count))

    def _add_each_image(self, outputs: Tensor, targets: Tensor) -> None:
        """Add each image's hits as a part, and its loss unless that is a user's, which may need a whole batch."""
        has_loss = isinstance(self.config.criterion, str)
        logits = self._score(outputs, targets)[1]
        for output, logit, target in zip(outputs.split(1), logits.split(1), targets.split(1), strict=True):
            if has_loss:
                mass = self.criterion.mass(self._labels(target))
                self.add_part({"loss": self._score(output, target)[0] * mass}, mass)
            self.add_part(dict(zip(("top1", "top5"), top_hits(logit, self._labels(target)), strict=True)), 1)

    def _score(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss, and the logits without a gradient."""
        with torch.autocast(self.device.type, enabled=False):
            outputs = at_least_float32(outputs)
            return self.criterion(outputs, targets), self.criterion.logits(outputs.detach()).detach()

    def _training_score(self, images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss, and the batch's sums of the loss and of the hits."""
        loss, logits = self._score(self(images), targets)
        return loss, torch.cat([loss.detach()[None] * len(images), top_hits(logits, self._labels(targets))])

    def _start_evaluation(self) -> None:
        self._scores, self._outcomes = {}, Outcomes()

    def _end_evaluation(self) -> None:
        super()._end_evaluation()
        data, is_fitting = internals.datamodule_of(self.trainer), self.trainer.state.fn == "fit"

        def positions(index: int, count: int) -> list[int]:
            assert isinstance(data, VisionDataModule)
            return data.scored_positions(Slot(0, index, *ranks.rank_and_world_size()), count)

        knows_places, thresholds = isinstance(data, VisionDataModule), None if is_fitting else self.thresholds
        outcomes = self._outcomes.gathered(positions if knows_places else None)
        temperature = temperature_of(outcomes) if is_fitting else self.temperature
        metrics, found = summary_of(outcomes := calibrated(outcomes, temperature), len(self.classes), thresholds)
        if not is_fitting or self.config.class_metrics or self.spec.multi_label:
            split = "test" if self.trainer.testing else "val"
            log_agreed(self, {f"{split}/{key}": value for key, value in metrics.items()})
            if self._spread.is_wanted and self.trainer.is_global_zero:
                for count, scores in jackknife_parts(outcomes, len(self.classes), metrics, found.get("thresholds")):
                    self._spread.add({f"{split}/{name}": score * count for name, score in scores.items()}, count)
        if not self.trainer.sanity_checking:
            self.last_validation = found | ({"temperature": torch.tensor(temperature)} if found else {})
            if is_fitting:
                self._take_choices(self.last_validation)

    def _draw_first_batch(self, images: Tensor, targets: Tensor) -> None:
        stages = Stages.find(self.trainer)
        number, first_epoch = (1, 0) if stages is None else (stages.index + 1, stages.first_epoch(stages.index))
        if self.current_epoch != first_epoch:
            return

        def draw(path: Path) -> None:
            from lightning_tasks.vision.plots import BATCH_SHOWN, draw_batch

            shown = self.normalize.undo(images[:BATCH_SHOWN]).cpu(), self._rows(targets[:BATCH_SHOWN]).cpu()
            draw_batch(*shown, self.classes, f"The first training batch of stage {number}", path)

        log_figure(self.trainer, f"batch-stage-{number}", draw)


def _bytes_of(weight: Tensor) -> memoryview:
    return weight.cpu().reshape(-1).view(torch.uint8).numpy().data
