"""Bringing what earlier releases wrote up to today's format. No other module knows an old key or an old default."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

FORMAT_VERSION = 3
ENTRY = "lightning_tasks"
_HYPERPARAMETERS = {"model": "hyper_parameters", "data": "datamodule_hyper_parameters"}
_RETIRED_DEFAULTS = {
    "HandwritingTask": {"start_heights": "null", "longest_word": "null"},
    "MemoryTask": {"inherited": "null"},
    "VisionTask": {"preprocessing": "null", "multi_label": "null", "decoding": "null", "numbered_classes": "true"},
    "LorenzTask": {"system": "null", "layout": "null"},
    "ObservedLorenzTask": {"system": "null", "layout": "null"},
}
_ANY_LENGTH = 10**9
_SMALLEST_RING = 4


def upgrade(checkpoint: dict[str, Any]) -> None:
    """Bring a checkpoint to today's format, in place. One that has it, or that is not ours, stays as it is."""
    entry = checkpoint.get(ENTRY, {})
    version, old = entry.get("format_version"), _Stored(checkpoint, entry)
    if version == 1:
        if config := entry.get("config"):
            entry["config"] = {"optimizer": None, "lr_scheduler": None} | config
            # What the user chose was not recorded. These are often given for one invocation only.
            entry["given_settings"] = ["trainer.max_steps", "trainer.max_epochs"]
        if to_format_2 := _TO_FORMAT_2.get(entry.get("task")):
            to_format_2(old)
    if version in (1, 2):
        if isinstance(config := entry.get("config"), dict) and config:
            config.setdefault("length", 1.0)
        if to_format_3 := _TO_FORMAT_3.get(entry.get("task")):
            to_format_3(old)
        entry["format_version"] = FORMAT_VERSION


def is_retired_default(class_name: str, setting: str, text: str) -> bool:
    """Whether this is a line of an earlier release's config.yaml, for a value that is no longer a setting."""
    return _RETIRED_DEFAULTS.get(class_name, {}).get(setting) == text


def upgrade_loop(record: dict[str, Any]) -> dict[str, Any]:
    """Return the contents of loop.json in today's form.

    A loop of release 0.1 keeps its recipe and its flags' defaults, and no earlier loop goes back to small boards. Of
    the earlier curve only the final match is kept, since the other points were sums of gating matches.
    """
    if record.get("format_version") not in (1, 2):
        return record
    record = {"recipe": "go-sgd.yaml"} | record | {"format_version": 3}
    flags: dict[str, Any] = {"small_board_generations": 0}
    if record["recipe"] == "go-sgd.yaml":
        flags |= {"generations": 16, "games": 160, "visits": 24, "cheap_share": 0.0, "min_rows": 6000}
        flags |= {"samples_per_generation": 24_000, "gate_games": 40, "gate_visits": None, "gate_score": 0.5}
    final_match = record.pop("final_match", None)
    return record | {"flags": flags, "matches": [final_match] if final_match else []}


def upgrade_export(description: dict[str, Any]) -> dict[str, Any]:
    """Return an export's .json file with all that is written today. The file has no number for its format."""
    if "numbered_classes" in description or not isinstance(description.get("preprocessing"), dict):
        return description
    return description | {
        "numbered_classes": False,
        "decoding": _decoding(description.get("decoding")),
        "preprocessing": _preprocessing(description["preprocessing"]),
    }


@dataclass(frozen=True)
class _Stored:
    """A checkpoint that is being upgraded in place. ``entry`` is this package's part of it."""

    checkpoint: dict[str, Any]
    entry: dict[str, Any]

    def arguments(self, section: str) -> list[dict[str, Any]]:
        """Return the places that hold the arguments of ``model`` or ``data``: the config and the hyperparameters."""
        config = (self.entry.get("config") or {}).get(section) or {}
        places = [
            config.get("init_args") if isinstance(config, dict) else None,
            self.checkpoint.get(_HYPERPARAMETERS[section]),
        ]
        return [place for place in places if isinstance(place, dict)]

    def fill(self, section: str, **values: Any) -> None:
        """Give the settings that it lacks the values that it was trained with."""
        for arguments in self.arguments(section):
            arguments.update({key: value for key, value in values.items() if key not in arguments})

    def make_spec(self, *names: str, still_settings: tuple[str, ...] = ()) -> dict[str, Any]:
        """Move what the data had filled in from the model's arguments into its ``spec``, and return that.

        Those in ``still_settings`` can be given too, so the hyperparameters get back the value that the config has.
        """
        filled = self.checkpoint.get("hyper_parameters", {})
        spec = {name: filled.get(name) for name in (*names, *still_settings)}
        given = self.arguments("model")[0] if self.entry.get("config") else {}
        filled.update({name: given.get(name) for name in still_settings}, spec=spec)
        for arguments in self.arguments("model"):
            for name in names:
                arguments.pop(name, None)
        return spec


def _upgrade_go(old: _Stored) -> None:
    old.fill("model", optimizer="sgd", recipe=None)
    state = old.entry["go"]
    state.setdefault("norm_baselines", {"normal": state["norm_baseline"]})
    state.setdefault("last_validation", {})
    data = old.arguments("data")
    state["board_size"] = 9 if data and data[0].get("path", "") is None else None  # that of the built-in games
    state["began_as_engine_file"] = False  # its detach_score_stdev is stored as true or false
    old.fill("model", detach_score_stdev=False)
    for of_rank in state["ranks"]:
        of_rank["train_metrics"] = of_rank.pop("figures")


def _upgrade_memory(old: _Stored) -> None:
    if state := old.entry.get("distilled_memory"):
        state["settings"]["weights_signature"] = None
    else:
        old.entry["memory"]["weights_signature"] = None
        for model in old.arguments("model"):  # the demonstration model took any task without being named
            if model.get("language_model") is None and old.entry["memory"]["settings"]["language_model"] == "demo":
                model["language_model"] = "demo"
    for data in old.arguments("data"):  # a prompt past the model's limit lost its middle
        if data.get("max_tokens") is None and (data.get("path") or data.get("context_words")):
            data["max_tokens"] = _ANY_LENGTH


def _leave_unrefined(old: _Stored) -> None:
    old.fill("model", refine_steps=0)
    old.fill("data", technical_text=False)
    old.entry["distilled_memory"] |= {"refiner": None, "summary": None}


def _upgrade_vision(old: _Stored) -> None:
    # The test split could validate, and nothing looked for copies, for a table beside class folders or for HEIC files.
    old.fill("data", strict_layout=False, black_level=None)
    # Names were sorted, whatever numbers the data gave them.
    old.fill("model", numbered_classes=False)
    settings = old.checkpoint.get("hyper_parameters", {})
    settings["decoding"] = _decoding(settings.get("decoding"))
    settings["preprocessing"] = _preprocessing(settings.get("preprocessing"))
    if data := old.checkpoint.get("VisionDataModule"):
        data["decoding"] = _decoding(data.get("decoding"))
        data["default_preprocessing"] = _preprocessing(data["default_preprocessing"])
        data["keeps_windows"] = True
    # These were thumbnails of validation images, with their captions.
    for key in ("images", "pairs", "sureness"):
        old.entry.get("vision", {}).get("last_validation", {}).pop(key, None)


def _make_vision_spec(old: _Stored) -> None:
    filled_in = ("numbered_classes", "multi_label", "preprocessing", "decoding")
    spec = old.make_spec(*filled_in, still_settings=("classes", "num_classes"))
    spec.update(multi_label=bool(spec["multi_label"]), class_counts=None)


def _decoding(old: dict[str, Any] | None) -> dict[str, Any]:
    """The first release ignored transparency, and took 65,535 for white."""
    old = old or {"white_level": 65535, "keeps_alpha": False}
    return {
        "black_level": 0,
        "white_level": old["white_level"],
        "keeps_alpha": old["keeps_alpha"],
        "scales_each_image": True,
    }


def _preprocessing(old: dict[str, Any] | None) -> dict[str, Any] | None:
    """Every model got a square from the middle, whatever its weights asked for."""
    return None if old is None else old | {"crop_mode": "center", "aspect": 1.0, "fill": [0, 0, 0]}


def _upgrade_lorenz(old: _Stored) -> None:
    trained = old.checkpoint.get("hyper_parameters", {})
    old.fill("model", noise=0.0)
    old.fill("data", phases=False, dimensions=None)
    for data in old.arguments("data"):
        if data.get("path") is not None:
            _keep_reading(data, trained)
    if (trained.get("system") or {}).get("system") == "kuramoto_sivashinsky" and trained.get("name") == "general":
        for model in old.arguments("model"):
            model["network_args"] = {"reach": 2} | (model.get("network_args") or {})
    if "analysis" in (state := old.entry.get("lorenz", {})):
        # It has the epoch's analysis itself, and not the network that made it.
        state["analysed_by"] = {"analysis": state.pop("analysis")}


def _make_lorenz_spec(old: _Stored) -> None:
    spec = old.make_spec("system", "layout", still_settings=("sites", "mean", "std", "network_args"))
    spec.update(network_inputs=None, model_error=None)
    if "variables" in (spec["layout"] or {}):  # a NetCDF file's grid was a rectangle, and its static fields no inputs
        old.fill("data", static=[], sphere=False)


def _keep_reading(data: dict[str, Any], trained: dict[str, Any]) -> None:
    """Spell out how the run read its file, where the default has changed."""
    layout, network = trained.get("layout") or {}, trained.get("network_args") or {}
    if "period" not in network:
        data["phases"] = False
    if "variables" in layout:  # NetCDF or Zarr
        data["dimensions"] = "by_place"
        data["variables"] = data.get("variables") or [
            variable.partition(" in ")[0] for variable in layout["variables"].split(", ")
        ]
        if data.get("periodic") is None:
            data["periodic"] = network.get("periodic")
    elif "shape" not in network and (trained.get("sites") or 0) >= _SMALLEST_RING:
        data["state_shape"] = data.get("state_shape") or [1, trained["sites"]]


def _upgrade_handwriting(old: _Stored) -> None:
    old.fill("model", monotonic=False, reader=False)


_TO_FORMAT_2 = {
    "GoTask": _upgrade_go,
    "MemoryTask": _upgrade_memory,
    "DistilledMemoryTask": _upgrade_memory,
    "VisionTask": _upgrade_vision,
    "LorenzTask": _upgrade_lorenz,
    "ObservedLorenzTask": _upgrade_lorenz,
    "HandwritingTask": _upgrade_handwriting,
}
_TO_FORMAT_3: dict[str | None, Callable[[_Stored], object]] = {
    # Go
    # Memory
    "MemoryTask": lambda old: old.make_spec("inherited"),
    "DistilledMemoryTask": _leave_unrefined,
    # Vision
    "VisionTask": _make_vision_spec,
    # Lorenz
    "LorenzTask": _make_lorenz_spec,
    # Handwriting
    "HandwritingTask": lambda old: old.make_spec(
        "start_heights", "longest_word", still_settings=("alphabet", "words_per_example")
    ),
}
