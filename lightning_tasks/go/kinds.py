"""KataGo's model names, such as ``b18c384nbt-fson-mish-rvgl-bnh``, parsed into its config dicts."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from lightning_tasks.core.errors import SettingError, suggest
from lightning_tasks.go.architecture import ATTENTION, EXPERIMENT, GATED_FFN, PLAIN_FFN


class _Base(NamedTuple):
    blocks: int
    block_kind: str
    pooling_blocks: Sequence[int]  # counted from 1
    trunk: int
    mid: int
    pooled: int
    policy: int
    value: int
    value_hidden: int
    belief_hidden: int
    beliefs: int
    attention_heads: int = 4


_MEDIUM_HEADS = (48, 48, 112, 96, 8)
_LARGE_HEADS = (48, 96, 128, 112, 8)
_HUGE_HEADS = (64, 96, 144, 128, 8)

BASE_KINDS = {
    "b1c6nbt": _Base(1, "bottlenest2", (), 6, 4, 4, 4, 4, 6, 4, 2, attention_heads=2),
    "b2c16": _Base(2, "regular", (2,), 16, 16, 8, 8, 8, 12, 12, 2, attention_heads=2),
    "b4c32": _Base(4, "regular", (3,), 32, 32, 16, 12, 12, 24, 24, 4, attention_heads=2),
    "b6c96": _Base(6, "regular", (3, 5), 96, 96, 32, 32, 32, 64, 48, 4),
    "b10c128": _Base(10, "regular", (5, 8), 128, 128, 32, 32, 32, 80, 64, 6),
    "b5c192nbt": _Base(5, "bottlenest2", (2, 4), 192, 96, 32, 32, 32, 80, 64, 6),
    "b15c192": _Base(15, "regular", (7, 12), 192, 192, 64, 32, 32, 96, 80, 8),
    "b20c256": _Base(20, "regular", (7, 12, 17), 256, 256, 64, *_MEDIUM_HEADS),
    "b30c256bt": _Base(30, "bottle", (7, 13, 19, 25), 256, 128, 64, *_MEDIUM_HEADS),
    "b24c320bt": _Base(24, "bottle", (7, 13, 19), 320, 160, 64, *_MEDIUM_HEADS),
    "b20c384bt": _Base(20, "bottle", (6, 11, 16), 384, 192, 64, *_MEDIUM_HEADS),
    "b23c256lbt": _Base(23, "bottle2", (6, 12, 18), 256, 128, 64, *_MEDIUM_HEADS),
    "b18c320lbt": _Base(18, "bottle2", (5, 10, 15), 320, 160, 64, *_MEDIUM_HEADS),
    "b15c384lbt": _Base(15, "bottle2", (4, 8, 12), 384, 192, 64, *_MEDIUM_HEADS),
    "b10c512lbt": _Base(10, "bottle2", (4, 8), 512, 256, 128, *_MEDIUM_HEADS),
    "b12c384llbt": _Base(12, "bottle3", (4, 7, 10), 384, 192, 64, *_MEDIUM_HEADS),
    "b10c384nbt": _Base(10, "bottlenest2", (3, 6, 9), 384, 192, 64, *_MEDIUM_HEADS),
    "b10c480nb3t": _Base(10, "bottlenest2", (3, 6, 9), 480, 160, 64, *_MEDIUM_HEADS),
    "b7c384lnbt": _Base(7, "bottlenest3", (2, 4, 6), 384, 192, 64, *_MEDIUM_HEADS),
    "b5c512nnbt": _Base(5, "bottlenest2bottlenest2", (2, 4, 5), 512, 128, 64, *_MEDIUM_HEADS),
    "b20c384lbt": _Base(20, "bottle2", (6, 11, 16), 384, 192, 64, *_MEDIUM_HEADS),
    "b30c320": _Base(30, "regular", range(6, 27, 5), 320, 320, 96, *_LARGE_HEADS),
    "b40c256": _Base(40, "regular", range(6, 37, 5), 256, 256, 64, *_LARGE_HEADS),
    "b18c384nbt": _Base(18, "bottlenest2", range(3, 16, 3), 384, 192, 64, *_LARGE_HEADS),
    "b14c448nbt": _Base(14, "bottlenest2", range(3, 13, 3), 448, 224, 64, *_LARGE_HEADS),
    "b40c384": _Base(40, "regular", range(6, 37, 5), 384, 384, 128, *_HUGE_HEADS),
    "b60c320": _Base(60, "regular", range(6, 57, 5), 320, 320, 96, *_HUGE_HEADS),
    "b41c384nbt": _Base(41, "bottlenest2", range(3, 40, 3), 384, 192, 64, *_HUGE_HEADS),
    "b32c448nbt": _Base(32, "bottlenest2", range(3, 31, 3), 448, 224, 64, *_HUGE_HEADS),
    "b28c512nbt": _Base(28, "bottlenest2", range(3, 28, 3), 512, 256, 64, 64, 128, 144, 128, 8),
    "b20c640nbt": _Base(20, "bottlenest2", range(3, 19, 3), 640, 320, 96, *_HUGE_HEADS),
    "sandbox": _Base(20, "regular", (7, 12, 17), 256, 256, 64, 48, 96, 112, 96, 8),
}

_CONVOLUTIONAL_OF_V117 = {
    "b8c192nbt": _Base(8, "bottlenest2", (3, 6), 192, 96, 32, 32, 32, 80, 64, 6),
    "b10c256nbt": _Base(10, "bottlenest2", (3, 6, 9), 256, 128, 64, 32, 32, 96, 80, 8),
    "b40c768nbt": _Base(40, "bottlenest2", range(3, 40, 3), 768, 384, 128, 128, 256, 256, 256, 8),
}
# What a transformer's name leaves out: the last six widths of a _Base, and for each name that of the FFN.
_TRANSFORMERS = {
    (32, 16, 16, 48, 32, 4): {"b5c48h3tfr": 128},
    (32, 32, 32, 64, 48, 4): {
        "b7c96h3tfrs": 256,
        "b7c96h6kv3qk32v16tflrs": 256,
        "b8c96h3tfrs": 256,
        "b5c192h3nbttfrs": 256,
        "b2b10c96h3tfrs": 256,
    },
    (32, 32, 32, 80, 64, 6): {"b4c256h4nbttflrs": 384},
    (32, 32, 32, 96, 80, 8): {
        "b14c192h6tfrs": 512,
        "b14c192h6tflrs": 512,
        "b5c384h6nbttflrs": 512,
        "b6c384h6nbttflrs": 512,
        "b7c384h6nbttflrs": 512,
        "b2b13c192h6tfrs": 512,
        "b2b5c384h6nbttflrs": 512,
        "b4b4c384h6nbttflrs": 512,
    },
    (48, 48, 96, 96, 96, 8): {"b16c256h8tfrs": 768, "b22c192h6tfrs": 512, "b10c384h6nbttflrs": 512},
    (64, 64, 128, 128, 128, 8): {
        "b21c384h12tfrs": 1024,
        "b21c384h12tflrs": 1024,
        "b9c768h12nbttflrs": 1024,
        "b15c512h8nbttflrs": 768,
        "b10c512h8nbt3tflrs": 768,
        "b14c512h8nbttflrs": 768,
    },
    (96, 96, 192, 192, 192, 8): {
        "b30c512h16tflrs": 1536,
        "b45c384h12tflrs": 1024,
        "b11c768h12nbt3tflrs": 1152,
        "b14c768h12nbt3tflrs": 1152,
        "b13c1024h16nbttflrs": 1536,
        "b15c1024h16nbt3tflrs": 1536,
    },
}
_TRANSFORMER_WIDTHS = {name: (ffn, widths) for widths, names in _TRANSFORMERS.items() for name, ffn in names.items()}
_TRANSFORMER_NAME = re.compile(
    r"(b(?P<convolutions>\d+))?b(?P<blocks>\d+)c(?P<trunk>\d+)h(?P<heads>\d+)"
    r"(kv(?P<kv_heads>\d+)qk(?P<query>\d+)v(?P<value>\d+))?(?P<nested>nbt(?P<depth>3)?)?tf(?P<learned>l)?r(?P<gated>s)?"
)
KINDS_OF_V117 = (*_CONVOLUTIONAL_OF_V117, *_TRANSFORMER_WIDTHS)
_EXPERIMENTS = re.compile(r"dnbt|gab|tab|-(qkn|ireg\d+|dwc|tcg|trb|trbnr|rgnh)\b")

# Block names mean nothing to the network. These two kinds number theirs oddly, and our configs equal KataGo's.
_BLOCK_NUMBERS: dict[str, Sequence[int]] = {"b30c256bt": range(30), "b7c384lnbt": (1, 3, 5, 6, 8, 9, 10)}


def config_for_kind(kind: str) -> dict[str, Any]:
    """Return the model config for a base name that is followed by at most one suffix of each family, in order."""
    base_name, *suffixes = kind.strip().lower().split("-")
    if experiment := _EXPERIMENTS.search(kind.lower()):
        raise SettingError("kind", f"{experiment[0]} in {kind!r} is {EXPERIMENT}. Choose a kind without it.")
    if base_name not in (names := [*BASE_KINDS, *KINDS_OF_V117]):
        raise SettingError("kind", f"unknown model kind {kind!r}. {suggest(base_name, names)}")
    config = (_transformer_config if base_name in _TRANSFORMER_WIDTHS else _convolutional_config)(base_name)
    if base_name in KINDS_OF_V117:
        del config["use_attention_pool"], config["num_attention_pool_heads"]
        config["gamma_weight_decay_center_1"] = True
    families = _suffix_families(len(config["block_kind"]), config["trunk_num_channels"])
    family_of = {suffix: index for index, family in enumerate(families) for suffix in family}
    previous_family = -1
    for suffix in suffixes:
        if suffix not in family_of:
            raise SettingError("kind", f"{kind!r} has the unsupported suffix -{suffix}. {suggest(suffix, family_of)}")
        if family_of[suffix] <= previous_family:
            order = ", ".join("|".join(family) for family in families)
            raise SettingError("kind", f"-{suffix} is out of place in {kind!r}. Give at most one each of: {order}.")
        previous_family = family_of[suffix]
        config |= families[previous_family][suffix]
    if "bnh" in suffixes and config["norm_kind"] in ("fixup", "fixscale"):
        raise SettingError("kind", f"-bnh in {kind!r} needs a batch norm. Add a norm suffix such as -fson.")
    return config


def _convolutional_config(name: str) -> dict[str, Any]:
    base = (BASE_KINDS | _CONVOLUTIONAL_OF_V117)[name]
    blocks = [
        [f"rconv{number}", base.block_kind + ("gpool" if position in base.pooling_blocks else "")]
        for position, number in enumerate(_BLOCK_NUMBERS.get(name, range(1, base.blocks + 1)), start=1)
    ]
    more = {"outermid_num_channels": 256, "initial_conv_1x1": True} if name == "b5c512nnbt" else {}
    return _config(base, blocks) | more


def _transformer_config(name: str) -> dict[str, Any]:
    ffn, widths = _TRANSFORMER_WIDTHS[name]
    (parts,) = (found.groupdict() for found in _TRANSFORMER_NAME.finditer(name))
    first, count, trunk, heads = (int(parts[key] or 0) for key in ("convolutions", "blocks", "trunk", "heads"))
    if parts["nested"]:
        kinds = ["bottlenest2"] * first + [f"bottlenest{parts['depth'] or 2}transformerropesg"] * count
        blocks = [[f"block{number}", kind] for number, kind in enumerate(kinds, start=1)]
    else:
        blocks = [[f"rconv{number}", "regular"] for number in range(1, first + 1)]
        for number in range(first + 1, first + count + 1):
            blocks += [[f"attn{number}", ATTENTION], [f"ffn{number}", GATED_FFN if parts["gated"] else PLAIN_FFN]]
    base = _Base(len(blocks), "", (), trunk, trunk // 2 if parts["nested"] else trunk, *widths)
    config = _config(base, blocks) | {"version": 17, "transformer_ffn_channels": ffn, "transformer_heads": heads}
    config["transformer_kv_heads"] = int(parts["kv_heads"] or heads)
    config |= {f"attention_{key}_head_dim": int(parts[key]) for key in ("query", "value") if parts[key]}
    return config | ({"learnable_rope": True} if parts["learned"] else {})


def _config(base: _Base, blocks: list[list[str]]) -> dict[str, Any]:
    return {
        "version": 15,
        "norm_kind": "fixup",
        "bnorm_epsilon": 1e-4,
        "bnorm_running_avg_momentum": 0.001,
        "initial_conv_1x1": False,
        "trunk_num_channels": base.trunk,
        "mid_num_channels": base.mid,
        "gpool_num_channels": base.pooled,
        "use_attention_pool": False,
        "num_attention_pool_heads": base.attention_heads,
        "block_kind": blocks,
        "p1_num_channels": base.policy,
        "g1_num_channels": base.policy,
        "v1_num_channels": base.value,
        "sbv2_num_channels": base.belief_hidden,
        "num_scorebeliefs": base.beliefs,
        "v2_size": base.value_hidden,
    }


def _suffix_families(blocks: int, trunk: int) -> list[dict[str, dict[str, Any]]]:
    plain_norms = {"fs": "fixscale", "bn": "bnorm", "brn": "brenorm", "fbrn": "fixbrenorm"}
    gamma_norms = {"bng": "bnorm", "brng": "brenorm", "fbrng": "fixbrenorm", "fson": "fixscaleonenorm"}
    return [
        {
            **{suffix: {"norm_kind": norm} for suffix, norm in plain_norms.items()},
            **{suffix: {"norm_kind": norm, "bnorm_use_gamma": True} for suffix, norm in gamma_norms.items()},
        },
        {name: {"activation": name} for name in ("elu", "gelu", "mish", "silu")},
        {"ap": {"use_attention_pool": True}},
        {
            "rvgi": {"use_repvgg_init": True},
            "rvgl": {"use_repvgg_linear": True},
            "rvglr": {"use_repvgg_init": True, "use_repvgg_learning_rate": True},
        },
        {
            "ih": {"has_intermediate_head": True, "intermediate_head_blocks": blocks // 2},
            "bnh": {"has_intermediate_head": True, "intermediate_head_blocks": blocks, "trunk_normless": True},
            "rnh": {"trunk_final_rmsnorm": True},
            "rsnh": {"trunk_final_rmsnorm": True, "trunk_rmsnorm_spatial": True},
        },
        {"meta": {"metadata_encoder": {"meta_encoder_version": 1, "internal_num_channels": trunk}}},
    ]
