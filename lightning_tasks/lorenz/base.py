"""The part of the Lorenz tasks that holds the surrogate, and builds it for the data."""

from collections.abc import Mapping
from typing import Any

import torch

from lightning_tasks.components.state_dicts import drop_metadata, load_strictly, weights_of
from lightning_tasks.components.task import GradientTask
from lightning_tasks.core.console import warn
from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.datamodules.lorenz.dynamics import Ensemble
from lightning_tasks.datamodules.lorenz.layout import ASPECTS_OF_PLACE, STEP, Layout
from lightning_tasks.datamodules.lorenz.spec import LorenzRequirements, LorenzSpec, ServedTrajectories
from lightning_tasks.datamodules.lorenz.trajectories import Trajectories
from lightning_tasks.lorenz.config import LorenzConfig
from lightning_tasks.lorenz.ensembles import error_arguments
from lightning_tasks.lorenz.matching import inputs_of, offered_by, place_of, taken_by
from lightning_tasks.lorenz.model_error import ModelError
from lightning_tasks.lorenz.network import (
    FOR_ANY_GRID,
    SAMPLED_STEPS,
    Scaling,
    Surrogate,
    WithoutPhases,
    arguments_for,
    create_network,
)
from lightning_tasks.lorenz.original import ARCHITECTURE, read_saved_surrogate
from lightning_tasks.runtime.hooks import Exportable, parameter_count


class AdaptingTask(GradientTask):
    """Has the network, its scaling, its inputs and its model error, and keeps in ``spec`` what builds them again."""

    config: LorenzConfig
    spec: LorenzSpec
    model_error: ModelError | None
    _takes_observations = _is_out_of_range = False
    _rollout: int | None = None
    _training_data: Trajectories | None = None

    def __init__(self, config: LorenzConfig, spec: LorenzSpec | None) -> None:
        saved = None if config.init_from is None else read_saved_surrogate(config.init_from, config.init_weights)
        given, recorded = dict(config), {} if saved is None else saved.settings
        replaced = [key for key in ("name", "mean", "std") if recorded.get(key, given[key]) != given[key]]
        self._overridden = dict.fromkeys(replaced, "the file of model.init_from has another")
        if config.network is not None:
            self._overridden |= dict.fromkeys(("name", "network_args"), "model.network is given")
        name, spec = _name_and_spec(config, recorded, spec)
        super().__init__(config.changed(name=name), spec, started_from=saved)
        self.network = create_network(str(name), spec.network_args) if config.network is None else config.network
        self.scaling, self.inputs = Scaling(spec.mean, spec.std), inputs_of(self.network, spec.network_inputs)
        self.register_state_dict_post_hook(drop_metadata)
        if saved is not None:
            remedy = "Give the network that it was trained with, as model.name or model.network."
            load_strictly(self.network, saved.network, saved.path, self._network_name, remedy)
        self._began_from_file = saved is not None
        self._layout: Layout | None = None
        self._set_model_error(spec.model_error)

    @property
    def surrogate(self) -> Surrogate:
        """The network with all that belongs to it, as a plain module that shares this task's weights."""
        return Surrogate(self.network, self.scaling, self.inputs, error=self.model_error)

    @property
    def useful_threads(self) -> int | None:  # type: ignore[override]
        return 1 if self.config.name == "bilinear" else None

    @property
    def _network_name(self) -> str:
        return self.config.name or type(self.network).__name__

    def describe(self) -> str:
        return f"{self._network_name}, {parameter_count(self):,} parameters"

    def architecture(self) -> dict[str, Any]:
        """Return what a file of bare weights must record beside them, so that they can be used again."""
        return {"name": self.config.name} | {key: self.spec.plain()[key] for key in ARCHITECTURE[1:]}

    def data_requirements(self) -> LorenzRequirements:
        """Ask for a scaling only for new weights. The ring networks keep a generated system's units."""
        is_trained = self._began_from_file or self.spec.sites is not None
        keeps_units = self.config.name not in FOR_ANY_GRID
        return LorenzRequirements(
            self._trained_on(), self.scaling.is_on, not is_trained, keeps_units, self.config.members
        )

    def adapt_to(self, spec: Any, stage: str) -> None:
        """Take the data's scaling and grid if there are none yet, and check that the network fits its sites."""
        if not isinstance(spec, ServedTrajectories):
            return
        if stage != "predict" and spec.are_observations != self._takes_observations:
            raise InputError("ObservedLorenzTask and ObservedLorenzDataModule go together. Use lorenz-observed.yaml.")
        data, self._rollout, self._layout = spec.data, spec.rollout, spec.data.layout
        self.check_layout(data, is_training=stage == "fit")
        if spec.statistics is not None:
            if self._began_from_file:
                raise SettingError("standardize", "the weights of model.init_from know unscaled data. Leave it out.")
            self._set_scaling(*spec.statistics)
        if self.spec.network_inputs is None:
            self._choose_inputs(spec, stage)
        elif stage == "fit" and self.inputs.static is None:  # further training may use another grid
            self._set_inputs(
                {key: value for key, value in self.spec.network_inputs.items() if key != "weights"}
                | place_of(data.layout)
            )
        self.surrogate.check_sites(data.sites, data.origin or "data.sites")
        if stage == "fit":
            self._training_data = data if self.config.stochastic else None
            if self.config.stochastic and self.model_error is None:
                self._set_model_error(error_arguments(data, self.surrogate))
            system, layout = spec.system and spec.system.arguments(), data.origin and data.layout.outline()
            self.spec = self.spec.changed(sites=data.sites, system=system, layout=layout or None)
        elif self.spec.sites is None:
            self.spec = self.spec.changed(sites=data.sites)

    def check_layout(self, data: Trajectories, is_training: bool = False) -> None:
        """Raise if the data's sites mean something else than in training. Further training may use another grid."""
        known = self._trained_on() if data.origin and not is_training else self.spec.layout or {}
        free = ASPECTS_OF_PLACE if is_training else ()
        data.layout.refuse_unlike({key: value for key, value in known.items() if key not in free}, data.origin)
        fraction = self.surrogate.fraction_cut_off(data)
        if fraction > 0.5 and data.origin and not data.part:
            raise InputError(
                f"{data.origin}: lies far beyond the training data, and the surrogate would cut its values off. "
                "Check its units, or train a new surrogate on data that covers them."
            )
        if fraction and not self._is_out_of_range:
            self._is_out_of_range = True
            warn(f"{data.origin or 'the data'} has some values far beyond the training data, which are cut off.")

    def _trained_on(self) -> dict[str, Any]:
        """Return the outline of the training data. Of generated data only the time step counts."""
        system = self.spec.system
        return self.spec.layout or ({STEP: Ensemble(**system).interval} if system else {})

    def _choose_inputs(self, served: ServedTrajectories, stage: str) -> None:
        """Give the network what it takes of the data. A new one of ours is first built for all of that."""
        data, offer = served.data, offered_by(served.data, served.has_phases)
        is_new = stage == "fit" and self.spec.sites is None
        if is_new and not self._began_from_file:
            self._fit_network_to(served, offer)
        taken = taken_by(self.network, offer, data.origin or "data.sites")
        if is_new and data.layout.static and "static" not in taken:
            warn(f"{self._network_name} has no channels for the static {', '.join(data.layout.static)}, and gets none.")
        self._set_inputs(taken if taken.get("is_gridded") or "weights" in taken else None)

    def _set_inputs(self, arguments: dict[str, Any] | None) -> None:
        if arguments is None or arguments != self.spec.network_inputs:
            self.inputs = inputs_of(self.network, arguments).to(self.device)
            self.spec = self.spec.changed(network_inputs=arguments)

    def _fit_network_to(self, served: ServedTrajectories, offer: Mapping[str, Any]) -> None:
        """Rebuild a network of any grid for the data's grid, or raise if a ring network cannot take that grid."""
        data, grid, name = served.data, served.data.layout.grid, self.config.name
        if name in FOR_ANY_GRID:
            arguments = arguments_for(name, data, self.scaling, offer, served.system)
            self.spec = self.spec.changed(network_args=arguments | (self.spec.network_args or {}))
            self.network = create_network(name, self.spec.network_args).to(self.device).to(self.dtype)
        elif name is not None and not grid.is_ring:
            edges = " with edges" if grid.points > 1 and not all(grid.wraps) else ""
            remedy = f", or for a ring give data.state_shape [1, {grid.sites}]" if data.layout.site_names else ""
            raise InputError(
                f"{data.origin or 'data.system'}: has {grid.describe()}{edges}, and the {name} network is for one ring "
                f"of sites. Use lorenz-general.yaml{remedy}."
            )

    def _set_scaling(self, mean: list[float] | None, std: list[float] | None) -> None:
        self.scaling = Scaling(mean, std).to(self.device)
        self.spec = self.spec.changed(mean=mean, std=std)

    def exportable(self) -> Exportable:
        if self.spec.sites is None:
            raise InputError("model.sites: the file does not say how many there are. Give it, as in --model.sites 40.")
        description = {"network": self._network_name} | self.architecture()
        del description["name"]
        inputs = {"states": torch.zeros(2, self.spec.sites)}
        inputs |= {} if self.inputs.period is None else {"phases": torch.zeros(2)}
        inputs |= {"forcings": torch.zeros(2, 2, self.inputs.forcing_values)} if self.inputs.forcings else {}
        is_forced_alone = self.inputs.forcings and self.inputs.period is None
        surrogate = Surrogate(self.network, self.scaling, self.inputs)
        module = WithoutPhases(surrogate) if is_forced_alone else surrogate
        return Exportable(module, inputs, ("next_states",), weights_of(self.network), description)

    def take_results(self, entry: dict[str, Any]) -> None:
        """Switch to float64 before the weights of a checkpoint in that precision are loaded."""
        if entry.get("lorenz", {}).get("float64"):
            self.double()

    def _take_spec(self, saved: LorenzSpec) -> None:
        """Take over what a checkpoint's weights were trained with, and what of their data this task does not know."""
        self._set_scaling(saved.mean, saved.std)
        self._set_inputs(saved.network_inputs)
        if self.model_error is None:
            self._set_model_error(saved.model_error)
        if self.spec.sites is None:
            self.spec = self.spec.changed(sites=saved.sites, system=saved.system, layout=saved.layout)

    @torch.no_grad()
    def _start_model_error(self) -> None:
        """Give the model error the size and the spectrum of the network's errors on the training data."""
        assert self.model_error is not None and self._training_data is not None
        if self.global_step == 0 and self.config.name is not None and not self._began_from_file:
            raise SettingError("loss", "crps learns the error of a trained network. Give one as model.init_from.")
        windows, *drivers = (
            None if each is None else torch.tensor(each).to(self.dtype).to(self.device)
            for each in self._training_data.spread_windows(SAMPLED_STEPS, 1)
        )
        assert windows is not None
        errors = (self.surrogate(windows[:, 0], *drivers) - windows[:, 1]) / self.scaling.std
        self.model_error.start_like(errors.nan_to_num(0, 0, 0))

    def _set_model_error(self, arguments: dict[str, Any] | None) -> None:
        self.model_error = None if arguments is None else ModelError(**arguments).to(self.device).to(self.dtype)
        self.spec = self.spec.changed(model_error=arguments)


def _name_and_spec(
    config: LorenzConfig, recorded: Mapping[str, Any], spec: LorenzSpec | None
) -> tuple[str | None, LorenzSpec]:
    """Return the network's name and what is known of its data.

    A checkpoint's ``spec`` wins over what the file of ``init_from`` has ``recorded``, and that wins over the config.
    """
    known: dict[str, Any] = {key: dict(config)[key] for key in ("name", "sites", "mean", "std", "network_args")}
    known |= recorded
    if recorded.get("name") == config.name:  # the config may add arguments for the same kind of network
        known["network_args"] = (config.network_args or {}) | (known["network_args"] or {})
    known |= {key: value for key, value in spec or () if value is not None}
    if config.network is not None:
        known |= {"name": None, "network_args": None}
    elif known["name"] is None:
        raise SettingError("network", "these weights are for a module of your own. Give that module again.")
    return known.pop("name"), LorenzSpec(**known)
