"""The LightningModule that alternates assimilation and training (Brajard, Carrassi, Bocquet and Bertino, 2020)."""

import copy
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from lightning_tasks.components.state_dicts import weights_of
from lightning_tasks.components.task import Scores
from lightning_tasks.core.config import takes
from lightning_tasks.core.errors import InputError
from lightning_tasks.datamodules.lorenz.observed_module import ObservedLorenzDataModule
from lightning_tasks.datamodules.lorenz.spec import LorenzSpec
from lightning_tasks.lorenz.assimilation.distances import taper_for
from lightning_tasks.lorenz.config import ObservedLorenzConfig
from lightning_tasks.lorenz.network import stepper
from lightning_tasks.lorenz.observed.reanalysis import Reanalysis, reanalyse
from lightning_tasks.lorenz.task import LorenzTask
from lightning_tasks.runtime import internals, random_state, ranks
from lightning_tasks.runtime.hooks import TaskHooks
from lightning_tasks.runtime.loader import Slot

_FIRST_NOISE, _LEAST_NOISE = 0.4, 1e-3  # in standard deviations of the data
_RADIUS = 2  # a poor network's errors are far more local than those of the equations' forecasts
_VALUES_AT_ONCE = 4_000_000  # of the local analyses' matrices
_TRAINING, _SCORING = 3, 4  # tell these generators from the data's


class ObservedLorenzTask(LorenzTask):
    """Each epoch begins by assimilating the observations with the present network, and then trains on that analysis.

    It takes the arguments of ``LorenzTask``, and an ``ObservedLorenzDataModule``. ``val/loss`` is the mean squared
    difference between held-out observations and the forecasts that have not yet seen them, so it includes their noise.
    """

    headline_metrics = ("forecast_rmse",)
    next_command = "validate"  # observations with gaps give no state to forecast from
    predict_held_out: Any = TaskHooks.predict_held_out  # nor any to write a fold's predictions for
    _takes_observations = True
    _noise, _analysed_in = _FIRST_NOISE, -1  # the network's error in one call; the epoch of the analysis
    # (series * time, 2, sites): the means, and their weights in the loss. It is as good as the user's data, so a
    # checkpoint has in its place what made it: the network's weights and its noise at the start of the epoch.
    _analysis: Tensor | None = None
    _analysed_by: Mapping[str, Any] = MappingProxyType({})

    @takes(ObservedLorenzConfig, LorenzSpec)
    def __init__(self, config: ObservedLorenzConfig, spec: LorenzSpec | None = None) -> None:
        super().__init__(config, spec)

    def unused_settings(self, stage: str) -> dict[str, str]:
        unused = dict.fromkeys(("clamp", "noise", "stochastic", "loss"), "it is not used in learning from observations")
        return super().unused_settings(stage) | unused

    def check_data(self, datamodule: Any, stage: str) -> None:
        if stage != "predict" and not isinstance(datamodule, ObservedLorenzDataModule):
            raise InputError("ObservedLorenzTask learns from observations. Give it an ObservedLorenzDataModule.")

    def on_train_epoch_start(self) -> None:
        if self._analysed_in != self.current_epoch:
            weights = {key: value.detach().cpu().clone() for key, value in weights_of(self.network).items()}
            self._analysed_by, self._analysed_in = {"weights": weights, "noise": self._noise}, self.current_epoch
            self._analysis = None
        if self._analysis is None:
            self._analysis, self._noise = self._assimilate(**self._analysed_by)
        self._analysis = self._analysis.to(self.device)
        super().on_train_epoch_start()

    def _lead_errors(self, batch: Tensor, slot: Slot) -> tuple[Tensor, int]:
        """Return each lead's weighted error on (N, 1 + leads, 1) indices into the analysis, and N."""
        assert self._analysis is not None
        means, weights = self._analysis[batch[..., 0]].unbind(2)
        return self._roll_out(means, weights=weights[:, 1:].transpose(0, 1).contiguous()), len(batch)

    def score_batch(self, batch: Tensor) -> Scores:
        """Filter some of the DataModule's ``series``, and return the sums over their innovations."""
        sums = self._reanalysis(self.network, self._noise, batch, _SCORING, lag=0).sums.to(self.device)
        if self.wants_parts:
            self.add_part({"loss": sums[0]}, sums[3])
        return dict(zip(("loss", "spread", "noise", "count"), sums, strict=True)), 1

    def compute_metrics(self, sums: dict[str, float], count: float) -> dict[str, float]:
        loss, spread, noise = (sums[name] / max(sums["count"], 1) for name in ("loss", "spread", "noise"))
        return {"loss": loss, "forecast_rmse": max(loss - noise, 0) ** 0.5, "forecast_spread": spread**0.5}

    def training_state(self) -> dict[str, Any]:
        state = {"noise": self._noise, "analysed_in": self._analysed_in, "analysed_by": dict(self._analysed_by)}
        return super().training_state() | state

    def load_training_state(self, state: dict[str, Any], settings: Mapping[str, Any]) -> None:
        super().load_training_state(state, settings)
        self._noise, self._analysed_in, self._analysed_by = state["noise"], state["analysed_in"], state["analysed_by"]
        self._analysis = self._analysed_by.get("analysis")

    def take_results(self, entry: dict[str, Any]) -> None:
        super().take_results(entry)
        self._noise = entry.get("lorenz", {}).get("noise", self._noise)

    @property
    def _data(self) -> ObservedLorenzDataModule:
        data = internals.datamodule_of(self.trainer)
        assert isinstance(data, ObservedLorenzDataModule)
        return data

    def _assimilate(self, weights: Mapping[str, Tensor], noise: float) -> tuple[Tensor, float]:
        """Return the analysis by a network with these weights, and a noise that fits the innovations better.

        The ranks divide the series between them.
        """
        series, (rank, world_size) = self._data.series("fit"), ranks.rank_and_world_size()
        at_once = max(_VALUES_AT_ONCE // (series.shape[3] * self._data.config.filter_members**2), 1)
        parts = series.tensor_split(
            min(-(-len(series) // at_once // world_size) * world_size or world_size, len(series))
        )
        network = copy.deepcopy(self.network).eval()
        network.load_state_dict(weights)
        of_rank = {}
        for number in range(rank, len(parts), world_size):
            analysis = self._reanalysis(network, noise, parts[number], _TRAINING, self.current_epoch, number)
            of_rank[number] = [part.cpu() for part in analysis]
        found = {number: part for shard in ranks.gather(of_rank) for number, part in shard.items()}
        means, variances, sums = zip(*(found[number] for number in range(len(parts))), strict=True)
        misses, spread, errors, _ = torch.stack(sums).sum(0).tolist()
        noise = max(noise * min(max((misses - errors) / max(spread, 1e-12), 0.5), 2), _LEAST_NOISE)
        # Where the observations are thin the analysis is mostly the network's own forecast, and teaches it little.
        variance = torch.cat(variances).flatten(0, 1)
        trust = 2 / (1 + variance / variance.median().clamp(min=1e-12))
        return torch.stack([torch.cat(means).flatten(0, 1), trust], dim=1), noise

    def _reanalysis(self, network: nn.Module, noise: float, observed: Tensor, *key: int, **options: int) -> Reanalysis:
        """Scale the observations and assimilate them, on the CPU if the device has no eigendecomposition."""
        values, weights, lags = observed.to(self.dtype).to(self.device).unbind(2)
        scaled = torch.stack([self.scaling(values).where(weights > 0, 0), weights * self.scaling.std, lags], dim=2)
        place, members = "cpu" if self.device.type == "mps" else self.device, self._data.config.filter_members
        taper = taper_for(self._data.trajectories("fit").layout, members, _RADIUS, place)
        draws, advance = random_state.generator(random_state.run_seed(), *key), stepper(network, self.inputs)

        def step(states: Tensor) -> Tensor:
            return advance(states.to(self.device)).to(states)

        with torch.autocast(self.device.type, enabled=False):
            return reanalyse(step, scaled.to(place), taper, members, noise, draws, **options)
