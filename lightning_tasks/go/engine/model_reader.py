"""Rebuilding a trainable network that computes what an engine's model file does.

It is a fixup network with gammas, which can hold any file exactly. The file lacks the heads that only training uses, so
they start from the nearest head that it has. Records are found by position, as old files have other names.
"""

import gzip
import math
import re
import zlib
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.core.files import reporting_read_errors
from lightning_tasks.datamodules.go.arrays import GLOBAL_INPUTS, INPUT_PLANES, METADATA_INPUTS
from lightning_tasks.go.architecture import (
    ATTENTION,
    GATED_FFN,
    MAX_BLOCKS,
    MAX_CHANNELS,
    NESTED_TRANSFORMERS,
    PLAIN_FFN,
    POOLING_SUFFIX,
)
from lightning_tasks.go.engine.model_writer import ENGINE_ACTIVATIONS, OUTPUT_MULTIPLIERS
from lightning_tasks.go.layers.basic import RMS_EPSILON
from lightning_tasks.go.layers.heads import ValueHead
from lightning_tasks.go.network import GoNetwork

MAX_BYTES = 2**31  # unpacked; the largest kind has 0.9 GB
_TOKEN = re.compile(rb"\s{0,1000}(\S{1,1000})")
_BINARY = re.compile(rb"\s{0,1000}@BIN@")
_LONGEST_NUMBER = 64  # in a text file, with the space after it
OLDEST_VERSION, NEWEST_VERSION = 8, 17
_NESTED_KINDS = {tuple(inner): kind for kind, inner in NESTED_TRANSFORMERS.items()} | {
    ("regular" + pooling, *["regular"] * (depth - 1)): f"bottlenest{depth}{pooling}"
    for depth in (2, 3)
    for pooling in ("", POOLING_SUFFIX)
}
_SCORE_BELIEFS = 4
_NEUTRAL_ERROR = -2.0  # with which the engine's search weighs a visit as about one
_STARTING_AT_ZERO = ("conv_scoring", "conv_futurepos", "conv_seki", "linear_s2", "linear_smix")


class Records:
    """Reads a file's records in turn. Each method raises an InputError that names the file and the place."""

    def __init__(self, path: Path) -> None:
        self.path, self._at, self._name = path, 0, "its header"
        with reporting_read_errors(path), (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            try:
                self._data = file.read(MAX_BYTES + 1)
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise self.damaged(f"it cannot be unpacked: {error}") from error
        if len(self._data) > MAX_BYTES:
            raise InputError(f"{path}: unpacks to more than {MAX_BYTES >> 30} GiB. Give a smaller network.")

    def damaged(self, problem: str) -> InputError:
        return InputError(f"{self.path}: not a whole KataGo model file ({problem}). Download or export it again.")

    def unsupported(self, problem: str) -> InputError:
        return InputError(f"{self.path}: {problem}, which cannot be trained here. Give another network.")

    def token(self) -> str:
        if not (found := _TOKEN.match(self._data, self._at)):
            raise self.damaged(f"it ends in {self._name}")
        self._at = found.end()
        return found[1].decode("ascii", "replace")

    def name(self) -> None:
        self._name = ascii(self.token()[:80])

    def number(self) -> float:
        token = self.token()
        with suppress(ValueError):
            if math.isfinite(number := float(token)):
                return number
        raise self.damaged(f"{self._name} has {token[:20]!a} in place of a number")

    def count(self, at_least: int = 1, at_most: int = 3 * MAX_CHANNELS) -> int:
        if not ((number := self.number()).is_integer() and at_least <= number <= at_most):
            raise self.damaged(f"{self._name} has {number:g} in place of a count from {at_least} to {at_most}")
        return int(number)

    def flag(self) -> bool:
        return bool(self.count(0, 1))

    def expect(self, what: str, *numbers: float) -> None:
        for number in numbers:
            if (found := self.number()) != number:
                raise self.unsupported(f"{self._name} has {found:g} in place of {number:g} among its {what}")

    def floats(self, *shape: int) -> Tensor:
        count = math.prod(shape)
        if 2 * count > len(self._data) - self._at:
            raise self.damaged(f"it ends in {self._name}")
        try:
            if binary := _BINARY.match(self._data, self._at):
                values, self._at = np.frombuffer(self._data, "<f4", count, binary.end()), binary.end() + 4 * count
            else:
                text = self._data[self._at : self._at + _LONGEST_NUMBER * count]
                words = text.split(None, count)
                self._at += len(text) - len(b"".join(words[count:]))
                values = np.fromiter(map(float, words), np.float64, count)
        except ValueError as error:
            raise self.damaged(f"{self._name} lacks some of its {count:,} numbers") from error
        tensor = torch.tensor(values).float().view(shape)
        if not tensor.isfinite().all():
            raise self.damaged(f"{self._name} has numbers that are not finite")
        return tensor

    def conv(self) -> Tensor:
        self.name()
        shape = [self.count() for _ in range(4)]
        self.expect("dilations", 1, 1)
        return self.floats(*shape).permute(3, 2, 0, 1).contiguous()

    def matrix(self) -> Tensor:
        self.name()
        return self.floats(self.count(), self.count()).T.contiguous()

    def bias(self) -> Tensor:
        self.name()
        return self.floats(self.count())

    def norm(self) -> tuple[Tensor, Tensor]:
        """Read a norm as a factor and an offset, each (1, C, 1, 1). This freezes a batch norm's statistics."""
        self.name()
        width, epsilon, has_scale, has_offset = self.count(), self.number(), self.flag(), self.flag()
        mean, variance = self.floats(width).double(), self.floats(width).double()
        factor = (self.floats(width) if has_scale else 1) / (variance + epsilon).sqrt()
        offset = (self.floats(width) if has_offset else 0) - mean * factor
        return factor.float().view(1, -1, 1, 1), offset.float().view(1, -1, 1, 1)

    def rms_width(self) -> int:
        """Read the start of an RMS norm's record, and return its width."""
        self.name()
        width = self.count()
        self.expect("settings", RMS_EPSILON)
        return width

    def end(self) -> None:
        if self._data[self._at :].strip():
            raise self.damaged(f"more follows after {self._name}")


def read_engine_file(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the model config of an engine file, and a complete state dict for it."""
    reader = _Reader(Records(path))
    reader.network()
    return reader.finished()


class _Reader:
    """Has a method for each kind of record, which adds that record to ``config`` and ``weights``."""

    def __init__(self, file: Records) -> None:
        self.file, self.version = file, 0
        self.config: dict[str, Any] = {"norm_kind": "fixup", "bnorm_use_gamma": True}
        self.weights: dict[str, Tensor] = {}
        self._head_widths: dict[str, list[tuple[int, int]]] = defaultdict(list)  # each layer's, and its default

    def agree(self, **settings: Any) -> None:
        """Record settings that a file has for each layer and a config only once, and raise if the layers differ."""
        for key, value in settings.items():
            if self.config.setdefault(key, value) != value:
                raise self.file.unsupported(f"its layers differ in {key}")

    def activation(self, may_be_identity: bool = False) -> str:
        self.file.name()
        kind = self.file.token().removeprefix("ACTIVATION_").lower() if self.version > 10 else "relu"
        if kind not in ENGINE_ACTIVATIONS:
            raise self.file.damaged(f"{kind[:20]!a} is not an activation")
        if not (may_be_identity and kind == "identity"):
            self.agree(activation=kind)
        return kind

    def norm(self, name: str) -> None:
        self.weights[f"{name}.gamma"], self.weights[f"{name}.beta"] = self.file.norm()
        self.activation()

    def head_norm(self, name: str, *layers_before: str) -> None:
        """Read a head's norm. Its bias layer has no gamma, so the gamma is folded into the layers that feed it."""
        gamma, self.weights[f"{name}.beta"] = self.file.norm()
        for key in (f"{layer}.weight" for layer in layers_before):
            if len(weight := self.weights[key]) != gamma.numel():
                raise self.file.damaged(f"{key} does not fit the norm after it")
            self.weights[key] = weight * gamma.view(-1, *[1] * (weight.ndim - 1))
        self.activation()

    def convs(self, prefix: str, *names: str) -> None:
        self.weights |= {f"{prefix}{name}.weight": self.file.conv() for name in names}

    def matrices(self, prefix: str, *names: str) -> None:
        self.weights |= {f"{prefix}{name}.weight": self.file.matrix() for name in names}

    def linear(self, name: str) -> None:
        self.weights[f"{name}.weight"], self.weights[f"{name}.bias"] = self.file.matrix(), self.file.bias()

    def network(self) -> None:
        file = self.file
        file.token()
        self.version = version = file.count(0)
        if not OLDEST_VERSION <= version <= NEWEST_VERSION:
            raise file.unsupported(f"is of version {version}, and not of {OLDEST_VERSION} to {NEWEST_VERSION}")
        self.config["version"] = max(version, 14)
        file.expect("inputs", INPUT_PLANES, GLOBAL_INPUTS)
        if version >= 13:
            file.expect("multipliers", *OUTPUT_MULTIPLIERS)
        has_metadata = version >= 15 and file.flag()
        if version >= 17 and file.flag():
            self.config["always_compute_pass_alive_under_suicide_rules"] = True
        file.expect("reserved numbers", *[0] * {15: 7, 16: 7, 17: 6}.get(version, 0))
        self.trunk(has_metadata)
        self.policy_head()
        self.value_head()
        file.end()

    def trunk(self, has_metadata: bool) -> None:
        file = self.file
        file.name()
        blocks, width, mid, _, _, pooled = file.count(1, MAX_BLOCKS), *(file.count(0) for _ in range(5))
        self.config |= {"trunk_num_channels": width, "mid_num_channels": mid, "gpool_num_channels": pooled}
        has_rms_end = self.version >= 15 and file.flag()  # the first published transformers are of version 15
        file.expect("reserved numbers", *[0] * (5 if self.version >= 15 else 0))
        self.convs("", "conv_spatial")
        if (kernel := self.weights["conv_spatial.weight"].shape[3]) in (1, 5):
            self.config[f"initial_conv_{kernel}x{kernel}"] = True
        self.matrices("", "linear_global")
        if has_metadata:
            self.metadata_encoder()
        self.config["block_kind"] = [[f"block{n + 1}", self.block(f"blocks.{n}", True)] for n in range(blocks)]
        if not has_rms_end:
            self.norm("norm_trunkfinal")
            return
        width, spatial = file.rms_width(), file.flag()
        file.expect("channel groups", 0)
        self.config |= {"trunk_final_rmsnorm": True, "trunk_rmsnorm_spatial": spatial}
        self.weights[f"norm_trunkfinal.{'gamma' if spatial else 'norm.weight'}"] = file.floats(width)
        self.weights["norm_trunkfinal.beta"] = file.floats(width)
        self.activation()

    def metadata_encoder(self) -> None:
        self.file.name()
        self.file.expect("inputs", METADATA_INPUTS)
        for name in ("metadata_encoder.linear1", "metadata_encoder.linear2"):
            self.linear(name)
            self.activation()
        self.weights["metadata_encoder.linear_output_to_trunk.weight"] = last = 2 * self.file.matrix()
        self.weights["metadata_encoder.feature_mask"] = torch.ones(METADATA_INPUTS)  # the file has it in the weights
        self.config["metadata_encoder"] = {"meta_encoder_version": 1, "internal_num_channels": last.shape[1]}

    def block(self, name: str, may_nest: bool) -> str:
        """Read a block and return its kind."""
        record = self.file.token()
        self.file.name()
        if record == "transformer_attention_block":
            return self.attention(name)
        if record == "transformer_ffn_block":
            return self.feed_forward(name)
        if record in ("ordinary_block", "gpool_block"):
            self.unit(f"{name}.normactconv1", pools=record == "gpool_block")
            self.unit(f"{name}.normactconv2")
            return "regular" + POOLING_SUFFIX if record == "gpool_block" else "regular"
        if record != "nested_bottleneck_block" or not may_nest:
            raise self.file.unsupported(f"{name} is of the kind {record[:40]!a}")
        count = self.file.count(1, MAX_BLOCKS)
        self.unit(f"{name}.normactconvp")
        inner = tuple(self.block(f"{name}.blockstack.{index}", False) for index in range(count))
        self.unit(f"{name}.normactconvq")
        if inner not in _NESTED_KINDS:
            raise self.file.unsupported(f"{name} holds {', '.join(inner[:8])}")
        return _NESTED_KINDS[inner]

    def unit(self, name: str, pools: bool = False) -> None:
        self.norm(f"{name}.norm")
        if pools:
            self.convs(f"{name}.convpool.", "conv1r", "conv1g")
            self.norm(f"{name}.convpool.normg")
            self.matrices(f"{name}.convpool.", "linear_g")
        else:
            self.convs(f"{name}.", "conv")

    def attention(self, name: str) -> str:
        file = self.file
        heads, key_heads, query_width, value_width = (file.count() for _ in range(4))
        file.expect("switches", 1)
        is_learned = file.flag()
        self.agree(transformer_heads=heads, transformer_kv_heads=key_heads, learnable_rope=is_learned)
        self.weights[f"{name}.norm1.weight"] = file.floats(width := file.rms_width())
        self._head_widths["attention_query_head_dim"].append((query_width, width // heads))
        self._head_widths["attention_value_head_dim"].append((value_width, width // heads))
        self.matrices(f"{name}.", "q_proj", "k_proj", "v_proj", "out_proj")
        file.name()
        if is_learned:
            self.weights[f"{name}.rope_freqs"] = file.floats(file.count(), file.count(), file.count())
        else:
            self.agree(rope_theta=file.number())
        return ATTENTION

    def feed_forward(self, name: str) -> str:
        _, hidden, is_gated = self.file.count(), self.file.count(), self.file.flag()
        self.agree(transformer_ffn_channels=hidden)
        self.weights[f"{name}.norm.weight"] = self.file.floats(self.file.rms_width())
        self.matrices(f"{name}.", "ffn_linear1")
        if is_gated:
            self.matrices(f"{name}.", "ffn_linear_gate")
        self.matrices(f"{name}.", "ffn_linear2")
        return GATED_FFN if is_gated else PLAIN_FFN

    def policy_head(self) -> None:
        file, weights, head = self.file, self.weights, "policy_head."
        file.name()
        outputs = file.count(2, 4) if self.version >= 17 else 4 if self.version == 16 else 2 if self.version > 11 else 1
        if self.version >= 17:
            file.expect("reserved numbers", 0, 0, 0)
            if outputs == 4:
                self.config["predict_q_values"] = True
        self.convs(head, "conv1p", "conv1g")
        self.head_norm(f"{head}biasg", f"{head}conv1g")
        self.matrices(head, "linear_g")
        self.head_norm(f"{head}bias2", f"{head}conv1p", f"{head}linear_g")
        self.config |= {f"{key}1_num_channels": len(weights[f"{head}conv1{key}.weight"]) for key in "pg"}
        weights[f"{head}conv2p.weight"] = self._all_policies(file.conv(), outputs)
        passing = file.matrix()
        if self.version >= 15:
            bias, activation, second = file.bias(), self.activation(may_be_identity=True), file.matrix()
            if activation == self.config["activation"]:
                weights |= {f"{head}linear_pass.weight": passing, f"{head}linear_pass.bias": bias}
                weights[f"{head}linear_pass2.weight"] = self._all_policies(second, outputs)
                return
            if self.version > 15 or bias.any() or second.shape[1] != len(passing):
                raise file.unsupported("its layers differ in activation")
            self.config["version"], passing = 14, second @ passing  # it is that version, written as 15
        weights[f"{head}linear_pass.weight"] = self._all_policies(passing, outputs)

    def _all_policies(self, played: Tensor, outputs: int) -> Tensor:
        """Return weights for all outputs: move, no reply, soft move, no soft reply, optimistic twice, any q-values."""
        if len(played) != outputs:
            raise self.file.damaged(f"its policy has {len(played)} outputs in place of {outputs}")
        move, optimistic = played[0], played[min(1, outputs - 1)]
        return torch.stack([move, 0 * move, move / 4, 0 * move, optimistic, optimistic, *played[2:]])

    def value_head(self) -> None:
        file, weights, head = self.file, self.weights, "value_head."
        file.name()
        if self.version >= 17:
            file.expect("reserved numbers", 0, 0, 0)
        self.convs(head, "conv1")
        self.head_norm(f"{head}bias1", f"{head}conv1")
        self.linear(f"{head}linear2")
        self.activation()
        self.linear(f"{head}linear_valuehead")
        self.linear(f"{head}linear_miscvaluehead")
        self.convs(head, "conv_ownership")
        hidden = len(weights[f"{head}linear2.weight"])
        self.config |= {"v1_num_channels": len(weights[f"{head}conv1.weight"]), "v2_size": hidden}
        self.config |= {"sbv2_num_channels": hidden, "num_scorebeliefs": _SCORE_BELIEFS}
        for part in ("weight", "bias"):
            value, misc = (weights[f"{head}linear_{name}valuehead.{part}"] for name in ("", "misc"))
            if len(misc) != (4 if self.version == 8 else 6) or misc.shape[1:] != value.shape[1:]:
                raise file.damaged("its value head has the wrong number of outputs")
            errors = misc[4:].clone()
            if self.version <= 9:
                errors = torch.full_like(misc[:2], _NEUTRAL_ERROR if part == "bias" else 0)
            elif self.version <= 12 and part == "bias":
                errors[1] -= math.log(5)  # as its multiplier has grown from 30 to 150
            weights[f"{head}linear_miscvaluehead.{part}"] = torch.cat([misc[:4], value, value])
            weights[f"{head}linear_moremiscvaluehead.{part}"] = torch.cat([errors, value, *[misc[:1]] * 3])

    def finished(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        for key, layers in self._head_widths.items():
            if any(width != default for width, default in layers):
                for width, _ in layers:
                    self.agree(**{key: width})
        try:
            with torch.device("meta"):  # a damaged header must not cost memory
                network = GoNetwork(self.config)
        except SettingError as error:
            raise self.file.damaged(f"{error.key}: {error.problem.partition('. ')[0]}") from error
        shapes = {name: tensor.shape for name, tensor in network.state_dict().items()}
        for name, tensor in self.weights.items():
            if shapes.get(name) != tensor.shape or not tensor.isfinite().all():
                raise self.file.damaged(f"{name} does not fit the rest")
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            fresh = ValueHead(network.arch).state_dict()
        fresh |= {f"{name}.weight": 0 * fresh[f"{name}.weight"] for name in _STARTING_AT_ZERO}
        return self.config, {f"value_head.{name}": tensor for name, tensor in fresh.items()} | self.weights
