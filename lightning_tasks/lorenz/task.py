"""The LightningModule that trains a one-step network on rollouts."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_tasks.components.gradients import clip_to_norm, gradients_of
from lightning_tasks.components.means import TrainingMeans
from lightning_tasks.components.optimizers import scheduled_lr
from lightning_tasks.components.soap import Soap
from lightning_tasks.components.task import Scores
from lightning_tasks.core import checks
from lightning_tasks.core.config import takes
from lightning_tasks.core.console import warn
from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.datamodules.lorenz.module import LorenzDataModule
from lightning_tasks.datamodules.lorenz.spec import LorenzSpec
from lightning_tasks.lorenz.base import AdaptingTask
from lightning_tasks.lorenz.config import LorenzConfig
from lightning_tasks.lorenz.ensembles import (
    TRAINING_MEMBERS,
    inflation_for,
    lead_scores,
    members_by_lead,
    validation_sums,
)
from lightning_tasks.lorenz.inputs import UNDRIVEN, Drivers
from lightning_tasks.lorenz.network import (
    FOR_ANY_GRID,
    lead_errors,
    set_training_modes,
    uniform_lead_errors,
)
from lightning_tasks.lorenz.noise import step_noise
from lightning_tasks.lorenz.pieces import LARGE_GRID
from lightning_tasks.lorenz.predictions import writing_forecasts
from lightning_tasks.runtime import internals, ranks
from lightning_tasks.runtime.loader import Slot
from lightning_tasks.storage.figures import save_figure

_PLOTTED_LEADS, _PLOTTED_VALUES = 200, 10_000_000
_SPREAD_SUMS = ("variance", "error of the mean")
_PARTS = 10  # into which the windows of a small evaluation fall
_LEADS_THAT_REPAY = 16_000  # compiling the general network on a CPU, counted over all batches


class LorenzTask(AdaptingTask):
    """A surrogate of one snapshot interval. A batch is (N, 1 + leads, sites) windows; the loss sums over the leads."""

    headline_metrics = ("mse_lead_1",)
    next_command = "lorenz forecast"
    other_prediction_suffixes = (".nc",)
    _workload = "lorenz"
    _means: TrainingMeans

    @takes(LorenzConfig, LorenzSpec)
    def __init__(self, config: LorenzConfig, spec: LorenzSpec | None = None) -> None:
        super().__init__(config, spec)
        self._has_blown_up, self._lacks_forcings = False, False
        self._held_still: list[nn.Parameter] = []  # the network's weights, while only its model error learns
        self._checked_sites = set[int]()
        self.writing_predictions = self._writing_forecasts  # on the class it stays the plain writer of arrays
        self._start_means(0)

    def forward(self, states: Tensor, phases: Tensor | None = None, forcings: Tensor | None = None) -> Tensor:
        """Return (N, sites) states one snapshot later, with NaN at the sites that never have a value.

        A network that was trained with them takes (N,) ``phases``, and (N, 2, values) ``forcings`` now and then.
        """
        return self.surrogate(states.to(self.dtype), phases, forcings)

    def rollout(
        self, states: Tensor, leads: int, phases: Tensor | None = None, forcings: Tensor | None = None
    ) -> Tensor:
        """Return the (N, leads, sites) states that follow (N, sites) states, under (N, 1 + leads, values) forcings."""
        return self.surrogate.at(Drivers(phases, forcings)).rollout(states.to(self.dtype), checks.count("leads", leads))

    def ensemble(
        self,
        states: Tensor,
        leads: int,
        members: int = 20,
        phases: Tensor | None = None,
        forcings: Tensor | None = None,
        keys: Sequence[Sequence[int]] | None = None,
    ) -> Tensor:
        """Return (N, members, leads, sites) forecasts with the model error. The rest is as for ``rollout``.

        ``states`` may be (N, M, sites), and the members then start from those M in turn. ``keys`` has a few whole
        numbers for each of the N, which fix its noise. By default they are drawn from torch's generator.
        """
        if not isinstance(states, Tensor) or states.dim() not in (2, 3):
            raise InputError("states: give a tensor of shape (N, sites), or (N, members, sites).")
        states = (states if states.dim() == 3 else states[:, None]).to(self.dtype)
        starts = states[
            :, torch.arange(checks.count("members", members, at_least=2), device=states.device) % states.shape[1]
        ]
        keys = torch.randint(2**31, (len(states), 1), device="cpu").tolist() if keys is None else keys
        model = self.surrogate.at(Drivers(phases, forcings))
        return torch.stack(list(members_by_lead(model, starts, checks.count("leads", leads), keys)), dim=2)

    def unused_settings(self, stage: str) -> dict[str, str]:
        unused = self._overridden | super().unused_settings(stage)
        if stage != "predict":
            unused["members"] = "it is for predict"
        if stage != "fit":
            return unused
        if self._rollout == 1:
            unused |= dict.fromkeys(("clamp", "noise"), "it acts between leads, and data.rollout is 1")
        if self.config.name in (*FOR_ANY_GRID, "bilinear"):
            unused |= dict.fromkeys(
                ("batch_statistics", "dropout"), f"the {self._network_name} network has no such layer"
            )
        return unused

    def batches_that_repay_compiling(self, device: torch.device) -> float:
        """Add the general network on a CPU, whose many small operations take twice as long eagerly.

        On a large grid it stays eager, since it then needs a fraction of the memory.
        """
        is_small = self._layout is None or self._layout.grid.points < LARGE_GRID
        is_gaining = device.type == "cpu" and self.config.name == "general" and is_small
        return _LEADS_THAT_REPAY // (self._rollout or 1) if is_gaining else super().batches_that_repay_compiling(device)

    def create_optimizer(self) -> Optimizer:
        if self.config.name == "multiscale":
            return Soap(self.parameters(), self.config.lr)
        return torch.optim.Adam(self.parameters(), self.config.lr, foreach=True)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit":
            if self.config.stochastic and self.model_error is None:
                raise SettingError("stochastic", "the model error needs the data's grid. Use a LorenzDataModule.")
            self.settings_changed()

    def settings_changed(self) -> None:
        """Have either the network or its model error learn, as the loss says."""
        if self.model_error is None:
            return
        is_for_error = self.config.loss == "crps"
        trained = self._held_still or [weight for weight in self.network.parameters() if weight.requires_grad]
        self._held_still = trained if is_for_error else []
        for weight in trained:
            weight.requires_grad_(not is_for_error)
        self.model_error.requires_grad_(is_for_error)
        for weight in self.parameters():
            weight.grad = weight.grad if weight.requires_grad else None

    def on_train_end(self) -> None:
        self._training_data = None  # so that a copy of the task does not hold it
        for weight in self._held_still:  # the network may be the user's, who will train it again
            weight.requires_grad_()

    def on_train_start(self) -> None:
        super().on_train_start()
        self.on_train_epoch_start()

    def on_train_epoch_start(self) -> None:
        statistics, dropout = self.config.batch_statistics, self.config.dropout
        statistics = not self._began_from_file if statistics is None else statistics
        set_training_modes(self.network, statistics, self.config.name is None if dropout is None else dropout)
        if self.model_error is None:
            return
        if self.config.loss == "mse":  # what it has learnt is the error of the network as that was
            self.model_error.is_trained.fill_(False)
            return
        self.network.eval()
        if not self.model_error.is_trained:
            self._start_model_error()

    def on_train_batch_start(self, batch: Tensor, batch_idx: int) -> None:
        if (schedule := self.config.schedule) is not None:
            self.trainer.optimizers[0].param_groups[0]["lr"] = scheduled_lr(schedule, self.current_epoch)

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        if self.config.loss == "crps":
            return self._ensemble_step(batch, self.slot(batch_idx))
        (errors, count), clamp = self._lead_errors(batch, self.slot(batch_idx)), self.config.clamp
        if len(errors) != self._leads:
            self._start_means(len(errors))
        # With one lead there is nothing to clamp. The means leave out what is NaN, as ``clamped`` then is.
        seen = errors.detach()
        clamped = (seen[:-1] >= (clamp or math.inf)).to(seen.dtype).mean()
        metrics = torch.cat([seen.mean()[None], seen, clamped[None], seen.new_full((1,), math.nan)])
        self._means.add(metrics * count, count)
        return errors.sum()

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        limit = self.config.gradient_clip
        # Unclipped, only the first step of a logged line is measured, as a run's last line may be cut short.
        if limit is not None or internals.is_logging_step(self.trainer):
            norm = clip_to_norm(gradients_of(optimizer), limit)
            self._means.add(nn.functional.pad(norm[None], (len(self._means.names) - 1, 0), value=math.nan), 1)
        super().configure_gradient_clipping(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def is_empty(self, batch: Any) -> bool:
        return super().is_empty(batch.get("states") if isinstance(batch, Mapping) else batch)

    def score_batch(self, batch: Tensor) -> Scores:
        windows, drivers = self._windows(batch)
        if self.wants_parts:  # neighbouring windows overlap, so a part is a long stretch of them
            size = math.ceil(len(windows) / math.ceil(_PARTS / self._spread.batches))
            # The CRPS takes too long to be computed twice, and gets no interval.
            scored, names = (windows[:, :2], ()) if self.config.loss == "crps" else (windows, ("loss",))
            for part in (slice(start, start + size) for start in range(0, len(windows), size)):
                sums = self._error_sums(scored[part], drivers.of(part))
                self.add_part({name: sums[name] for name in (*names, *self.headline_metrics)}, len(windows[part]))
        # The parts' total would be rounded otherwise, and a resumed run may want them at other times.
        return self._error_sums(windows, drivers), len(windows)

    def compute_metrics(self, sums: dict[str, float], count: float) -> dict[str, float]:
        """While the model error is trained, also set its inflation to what the validation data calls for."""
        variances, errors = ([sums.pop(key) for key in list(sums) if key.startswith(name)] for name in _SPREAD_SUMS)
        metrics = super().compute_metrics(sums, count)
        if variances and self.model_error is not None and (self._stage, self.scored_split) == ("fit", "val"):
            metrics["inflation"] = inflation_for(variances, errors)
            self.model_error.inflation.fill_(metrics["inflation"])
        return metrics

    def predict_step(self, batch: Mapping[str, Any] | Tensor, batch_idx: int = 0) -> dict[str, Tensor]:
        """Return each state's (N, leads, sites) ``forecast``, with its ``member`` and ``snapshot`` if known.

        With ``model.members`` the forecast is (N, members, leads, sites).
        """
        if not isinstance(batch, Mapping) or "states" not in batch:
            batch = {"states": self._tensor_of(batch, 2, "(N, sites)"), "leads": 1}
        places = {key: batch[key] for key in ("member", "snapshot") if key in batch}
        states, leads, phases, forcings = batch["states"], batch["leads"], batch.get("phases"), batch.get("forcings")
        if (members := self.config.members) is None:
            forecast = self.rollout(states, leads, phases, forcings)
        else:
            keys = torch.stack(list(places.values()), dim=1).tolist() if places else None
            forecast = self.ensemble(states, leads, members, phases, forcings, keys)
        if not self._has_blown_up and not self.inputs.masked(forecast).isfinite().all():
            self._has_blown_up = True
            warn("some forecasts blow up, and are not finite. Check that the states have the training data's units.")
        if forcings is not None:
            is_unknown = forcings[:, 1:].isnan().all(dim=2, keepdim=True)
            forecast = forecast.masked_fill(is_unknown if members is None else is_unknown[:, None], math.nan)
            if not self._lacks_forcings and is_unknown.any():
                self._lacks_forcings = True
                warn("the leads past the forcings' last time are left missing. For those, add the forcings' future.")
        return {"forecast": forecast} | places

    def predict_held_out(self, batch: Any, batch_idx: int) -> dict[str, Tensor]:
        """Return each window's ``forecast`` and ``truth``, with its ``member`` and ``snapshot`` if they are known."""
        windows, drivers = self._unscaled_windows(batch)
        found = {"forecast": self.rollout(windows[:, 0], windows.shape[1] - 1, *drivers), "truth": windows[:, 1:]}
        if isinstance(data := internals.datamodule_of(self.trainer), LorenzDataModule):
            found |= data.places_in_validation(batch_idx * data.config.val_batch_size + torch.arange(len(windows)))
        return found

    def draw_figures(self, datamodule: Any, folder: Path) -> list[Path]:
        """Draw one forecast beside the truth."""
        from lightning_tasks.lorenz.skill import Skill

        if not isinstance(datamodule, LorenzDataModule) or not datamodule.can_score_forecasts:
            return []
        leads = max(min(_PLOTTED_LEADS, _PLOTTED_VALUES // datamodule.trajectories("fit").sites), 1)
        skill = Skill.of(self.surrogate, datamodule.truth(1, leads, with_climatology=False))
        return [save_figure(skill.plot(), folder / "hovmoller.png")]

    def training_state(self) -> dict[str, Any]:
        return {"leads": self._leads, "began_from_file": self._began_from_file, "float64": self.dtype == torch.float64}

    def load_training_state(self, state: dict[str, Any], settings: Mapping[str, Any]) -> None:
        self._start_means(state["leads"])
        self._began_from_file = state["began_from_file"]
        self._take_spec(LorenzSpec(**settings["spec"]))

    def _writing_forecasts(self, path: Path) -> AbstractContextManager[Callable[[Any], None]]:
        return writing_forecasts(path, lambda: self._layout)

    def _error_sums(self, windows: Tensor, drivers: Drivers) -> dict[str, Tensor]:
        errors = lead_errors(self.network, windows, None, self.inputs, drivers, weights=self._weights(windows))
        sums = dict(
            zip(_error_names(len(errors)), torch.cat([errors.mean()[None], errors]) * len(windows), strict=True)
        )
        if self.config.loss == "crps" and self.model_error is not None:
            crps, *rows = validation_sums(self.surrogate.at(drivers), windows)
            sums["loss"] = crps.mean()
            for name, row in zip(_SPREAD_SUMS, rows, strict=True):
                sums |= {f"{name} at {lead}": value for lead, value in enumerate(row)}
        return sums

    def _ensemble_step(self, batch: Any, slot: Slot) -> Tensor:
        """Return the loss of the model error, in which the first lead sets its size and the later ones its memory."""
        assert self.model_error is not None
        windows, drivers = self._windows(batch)
        draws = step_noise(windows, slot, TRAINING_MEMBERS * math.prod(self.model_error.shape))
        scores = lead_scores(self.surrogate.at(drivers), windows, draws.contiguous())
        if len(scores) != self._leads:
            self._start_means(len(scores))
        seen = scores[:, 0].detach().mean()[None] * len(windows)
        self._means.add(nn.functional.pad(seen, (0, len(self._means.names) - 1), value=math.nan), len(windows))
        return (scores.sum(dim=1) / torch.arange(1, len(scores) + 1, device=scores.device) ** 2).sum()

    def _lead_errors(self, batch: Tensor, slot: Slot) -> tuple[Tensor, int]:
        """Return the training error at each lead, and the number of windows."""
        (windows, drivers), config = self._windows(batch), self.config
        noise = config.noise * step_noise(windows, slot) if config.noise and windows.shape[1] > 2 else None
        follows_error = config.clamp is not None or bool(config.noise)
        is_shared = follows_error and not slot.draws_by_rank and ranks.rank_and_world_size()[1] > 1
        errors = self._roll_out(windows, config.clamp, drivers, noise, average=ranks.mean if is_shared else None)
        return errors, len(windows)

    def _roll_out(
        self,
        windows: Tensor,
        clamp: float | None = None,
        drivers: Drivers = UNDRIVEN,
        noise: Tensor | None = None,
        weights: Tensor | None = None,
        average: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Return the training error at each lead, through the compiler if the run has one."""
        weights = self._weights(windows, weights)
        if not (compiler := self.compiler).is_on:
            return lead_errors(self.network, windows, clamp, self.inputs, drivers, noise, weights, average)
        limit = compiler.numbers("clamp", [clamp or math.inf], windows)
        return uniform_lead_errors(
            compiler.call, self.network, windows, limit, self.inputs, drivers, noise, weights, average
        )

    def _weights(self, windows: Tensor, more: Tensor | None = None) -> Tensor | None:
        """Return the sites' weights at each lead of some windows, times any further (leads, N, sites) weights."""
        if (weights := self.inputs.weights) is None:
            return more
        return weights.expand(windows.shape[1] - 1, 1, -1) if more is None else weights * more

    def _start_means(self, leads: int) -> None:
        self._leads, self._means = leads, TrainingMeans([*_error_names(leads), "clamp_share", "grad_norm"])

    def _windows(self, batch: Any) -> tuple[Tensor, Drivers]:
        """Return a batch's scaled windows, which are 0 where there is no value, and their drivers."""
        windows, drivers = self._unscaled_windows(batch)
        return self.inputs.masked(self.scaling(windows)), drivers

    def _unscaled_windows(self, batch: Any) -> tuple[Tensor, Drivers]:
        windows, drivers = batch, UNDRIVEN
        if isinstance(batch, Mapping) and "states" in batch:
            windows, drivers = batch["states"], Drivers(batch.get("phases"), batch.get("forcings"))
        elif isinstance(batch, list | tuple) and len(batch) == 2 and np.shape(batch[1]) == np.shape(batch[0])[:1]:
            windows, drivers = batch[0], Drivers(batch[1])
        return self._tensor_of(windows, 3, "(N, 1 + leads, sites)").to(self.dtype), drivers

    def _tensor_of(self, batch: Any, dimensions: int, shape: str) -> Tensor:
        found = batch[0] if isinstance(batch, list | tuple) and len(batch) == 1 else batch  # from a TensorDataset
        if not isinstance(found, Tensor) or found.dim() != dimensions or found.shape[1] < 2:
            raise InputError(f"LorenzTask takes batches of shape {shape}. Serve one such tensor.")
        if found.shape[-1] not in self._checked_sites:  # a user's own data has not been through ``adapt_to``
            self.surrogate.check_sites(found.shape[-1], "data")
            self._checked_sites.add(found.shape[-1])
        return found


def _error_names(leads: int) -> list[str]:
    return ["loss", *(f"mse_lead_{lead}" for lead in range(1, leads + 1))]
