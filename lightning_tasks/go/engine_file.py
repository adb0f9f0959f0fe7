"""The model file of KataGo's engine, versions 14 to 16: ASCII tokens, a line each, between blocks of float32."""

import gzip
import re
from pathlib import Path

import torch
from torch import Tensor, nn

from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import atomic_write
from lightning_tasks.datamodules.go.arrays import GLOBAL_INPUTS, INPUT_PLANES, METADATA_INPUTS
from lightning_tasks.go.architecture import POOLING_SUFFIX, Architecture
from lightning_tasks.go.blocks import GlobalPoolConv, NestedBlock, Unit
from lightning_tasks.go.heads import PolicyHead, ValueHead
from lightning_tasks.go.network import GoNetwork, MetadataEncoder
from lightning_tasks.go.norms import BatchNorm, ScaleAndBias

MAX_NAME_LENGTH = 96
_NOT_IN_NAMES = re.compile(r"[^A-Za-z0-9_-]")
_ENGINE_BLOCKS = ("regular", "bottlenest2", "bottlenest3")
_ENGINE_ACTIVATIONS = ("relu", "mish", "identity")
# Of TD score, score mean, score deviation, lead, variance time, and the short-term value and score errors.
_OUTPUT_MULTIPLIERS = (20.0, 20.0, 20.0, 20.0, 40.0, 0.25, 150.0)
_EPSILON = 1e-20  # training's own is inside the running deviation already


def engine_name(text: str) -> str:
    """The nearest name that every engine accepts."""
    return _NOT_IN_NAMES.sub("_", text)[:MAX_NAME_LENGTH] or "model"


def why_not_exportable(arch: Architecture) -> str | None:
    """What keeps the engine from running an architecture, if anything."""
    kinds = [kind for _, kind in arch.block_kind]
    if not 14 <= arch.version <= 16:
        return f"it is version {arch.version}, and versions 14 to 16 can be written"
    if arch.activation not in _ENGINE_ACTIVATIONS:
        return f"the engine has no {arch.activation} activation, only relu and mish"
    if other := next((kind for kind in kinds if kind.removesuffix(POOLING_SUFFIX) not in _ENGINE_BLOCKS), None):
        return f"the engine has no {other} block, only regular and nested bottleneck ones"
    if arch.use_attention_pool and any(kind.endswith(POOLING_SUFFIX) for kind in kinds):
        return "the engine has no attention pooling"
    if arch.mid_num_channels <= arch.gpool_num_channels:
        return "the engine needs more mid_num_channels than gpool_num_channels"
    return None


@torch.no_grad()
def engine_bytes(network: GoNetwork, name: str, as_version: int | None = None) -> bytes:
    """The uncompressed file. ``as_version=15`` writes a version 14 network for tools that need the later layout."""
    arch = network.arch
    if problem := why_not_exportable(arch):
        raise InputError(f"This network cannot be exported: {problem}. Train a kind that the engine can run.")
    version = as_version or arch.version
    if version != arch.version and (arch.version, version) != (14, 15):
        raise InputError(
            f"--as-version: a version {arch.version} network cannot be written as {version}. Leave it out."
        )
    if network.metadata_encoder is not None and version < 15:
        raise InputError("--as-version: a metadata encoder needs version 15. Give --as-version 15.")
    if name != engine_name(name):
        raise InputError(f"--name: {name!r} is not accepted. Give up to {MAX_NAME_LENGTH} of A-Z, a-z, 0-9, _ and -.")
    writer = _Writer(arch, version)
    writer.network(network, name)
    return b"".join(writer.parts)


def write_engine_file(contents: bytes, path: Path) -> None:
    """Atomically, and compressed if the name ends in ``.gz``. The engine ignores the name of the unfinished file."""
    with atomic_write(path) as file:
        file.write(gzip.compress(contents, compresslevel=6, mtime=0) if path.suffix.lower() == ".gz" else contents)


class _Writer:
    """A method for each kind of record, which appends it to ``parts``."""

    def __init__(self, arch: Architecture, version: int) -> None:
        self.arch, self.version = arch, version
        self.parts: list[bytes] = []

    def tokens(self, *tokens: object) -> None:
        self.parts += [f"{token}\n".encode("ascii") for token in tokens]

    def floats(self, values: Tensor) -> None:
        values = values.detach().to("cpu", torch.float32)
        if not values.isfinite().all():
            raise InputError("This network has weights that are not finite. Export an earlier checkpoint.")
        self.parts.append(b"@BIN@" + values.numpy().astype("<f4").tobytes() + b"\n")

    def conv(self, name: str, weight: Tensor) -> None:
        outputs, inputs, height, width = weight.shape
        self.tokens(name, height, width, inputs, outputs, 1, 1)
        self.floats(weight.permute(2, 3, 1, 0))

    def matrix(self, name: str, weight: Tensor) -> None:
        self.tokens(name, weight.shape[1], weight.shape[0])
        self.floats(weight.T)

    def bias(self, name: str, values: Tensor) -> None:
        self.tokens(name, len(values))
        self.floats(values)

    def activation(self, name: str, kind: str | None = None) -> None:
        self.tokens(name, f"ACTIVATION_{(kind or self.arch.activation).upper()}")

    def norm(self, name: str, norm: ScaleAndBias) -> None:
        beta = norm.beta.flatten()
        has_scale = norm.gamma is not None or norm.fixed_scale is not None
        self.tokens(name, len(beta), _EPSILON, int(has_scale), 1)
        if isinstance(norm, BatchNorm):
            self.floats(norm.running_mean)
            self.floats((norm.running_std.square() - _EPSILON).clamp(min=_EPSILON))
        else:
            self.floats(torch.zeros_like(beta))
            self.floats(torch.ones_like(beta))
        if has_scale:
            self.floats((torch.ones_like(norm.beta) * norm.scale()).flatten())
        self.floats(beta)

    def network(self, network: GoNetwork, name: str) -> None:
        arch, reserved = self.arch, self.version >= 15
        self.tokens(name, self.version, INPUT_PLANES, GLOBAL_INPUTS, *_OUTPUT_MULTIPLIERS)
        self.tokens(*[int(network.metadata_encoder is not None), *[0] * 7] * reserved)
        mid, pooled = arch.mid_num_channels, arch.gpool_num_channels
        self.tokens("trunk", len(network.blocks), arch.trunk_num_channels, mid, mid - pooled, pooled, pooled)
        self.tokens(*[0] * 6 * reserved)
        self.conv("model.conv_spatial", network.conv_spatial.weight)
        self.matrix("model.linear_global", network.linear_global.weight)
        if network.metadata_encoder is not None:
            self.metadata_encoder("model.sgf_metadata_encoder", network.metadata_encoder)
        for index, block in enumerate(network.blocks):
            self.block(f"model.blocks.{index}", block)
        self.norm("model.norm_trunkfinal", network.norm_trunkfinal)
        self.activation("model.act_trunkfinal")
        self.policy_head("model.policy_head", network.policy_head)
        self.value_head("model.value_head", network.value_head)

    def metadata_encoder(self, name: str, encoder: MetadataEncoder) -> None:
        self.tokens(name, METADATA_INPUTS)
        hidden = [
            (encoder.linear1, encoder.linear1.weight * encoder.feature_mask),
            (encoder.linear2, encoder.linear2.weight),
        ]
        for number, (layer, weight) in enumerate(hidden, start=1):
            self.matrix(f"{name}.mul{number}", weight)
            self.bias(f"{name}.bias{number}", layer.bias)
            self.activation(f"{name}.act{number}")
        self.matrix(f"{name}.mul3", 0.5 * encoder.linear_output_to_trunk.weight)

    def block(self, name: str, block: nn.Module) -> None:
        if isinstance(block, NestedBlock):
            self.tokens("nested_bottleneck_block", name, len(block.blockstack))
            self.unit(f"{name}.normactconvp", block.normactconvp)
            for index, inner in enumerate(block.blockstack):
                self.block(f"{name}.blockstack.{index}", inner)
            self.unit(f"{name}.normactconvq", block.normactconvq)
            return
        units = {key: unit for key, unit in block.named_children() if isinstance(unit, Unit)}
        self.tokens("ordinary_block" if units["normactconv1"].convpool is None else "gpool_block", name)
        for key, unit in units.items():
            self.unit(f"{name}.{key}", unit)

    def unit(self, name: str, unit: Unit) -> None:
        self.norm(f"{name}.norm", unit.norm)
        self.activation(f"{name}.act")
        if not isinstance(pooled := unit.convpool, GlobalPoolConv):
            self.conv(f"{name}.conv", unit.kernel())
            return
        self.conv(f"{name}.convpool.conv1r", pooled.conv1r.weight)
        self.conv(f"{name}.convpool.conv1g", pooled.conv1g.weight)
        self.norm(f"{name}.convpool.normg", pooled.normg)
        self.activation(f"{name}.convpool.actg")
        self.matrix(f"{name}.convpool.linear_g", pooled.linear_g.weight)

    def policy_head(self, name: str, head: PolicyHead) -> None:
        # The policy and the short-term optimistic one, then the q-values.
        played = [0, 5, 6, 7] if self.arch.has_q_values else [0, 5]
        self.tokens(name)
        self.conv(f"{name}.conv1p", head.conv1p.weight)
        self.conv(f"{name}.conv1g", head.conv1g.weight)
        self.norm(f"{name}.biasg", head.biasg)
        self.activation(f"{name}.actg")
        self.matrix(f"{name}.linear_g", head.linear_g.weight)
        self.norm(f"{name}.bias2", head.bias2)
        self.activation(f"{name}.act2")
        self.conv(f"{name}.conv2p", head.conv2p.weight[played])
        if self.version == 14:
            self.matrix(f"{name}.linear_pass", head.linear_pass.weight[played])
            return
        if head.linear_pass2 is None:  # two layers that do what version 14's one does
            width = self.arch.p1_num_channels
            first = nn.functional.pad(head.linear_pass.weight[played], (0, 0, 0, width - len(played)))
            bias, activation, second = torch.zeros(width), "identity", torch.eye(len(played), width)
        else:
            first, bias = head.linear_pass.weight, head.linear_pass.bias
            activation, second = self.arch.activation, head.linear_pass2.weight[played]
        self.matrix(f"{name}.linear_pass", first)
        self.bias(f"{name}.linear_pass_bias", bias)
        self.activation(f"{name}.act_pass", activation)
        self.matrix(f"{name}.linear_pass2", second)

    def value_head(self, name: str, head: ValueHead) -> None:
        misc, more = head.linear_miscvaluehead, head.linear_moremiscvaluehead
        self.tokens(name)
        self.conv(f"{name}.conv1", head.conv1.weight)
        self.norm(f"{name}.bias1", head.bias1)
        self.activation(f"{name}.act1")
        self.matrix(f"{name}.linear2", head.linear2.weight)
        self.bias(f"{name}.bias2", head.linear2.bias)
        self.activation(f"{name}.act2")
        self.matrix(f"{name}.linear_valuehead", head.linear_valuehead.weight)
        self.bias(f"{name}.bias_valuehead", head.linear_valuehead.bias)
        self.matrix(f"{name}.linear_miscvaluehead", torch.cat([misc.weight[:4], more.weight[:2]]))
        self.bias(f"{name}.bias_miscvaluehead", torch.cat([misc.bias[:4], more.bias[:2]]))
        self.conv(f"{name}.conv_ownership", head.conv_ownership.weight)
