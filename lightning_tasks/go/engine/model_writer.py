"""Writing the engine's model file, versions 14 to 17: ASCII tokens, one on each line, between blocks of float32."""

import gzip
import re
from pathlib import Path

import torch
from torch import Tensor, nn

from lightning_tasks.components.state_dicts import first_non_finite
from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import atomic_write
from lightning_tasks.datamodules.go.arrays import GLOBAL_INPUTS, INPUT_PLANES, METADATA_INPUTS
from lightning_tasks.go.architecture import LOGIT_BOUND_LIMIT, POOLING_SUFFIX, TRANSFORMER_KINDS, Architecture
from lightning_tasks.go.layers.basic import RMS_EPSILON, BatchNorm, RMSTrunkEnd, ScaleAndBias
from lightning_tasks.go.layers.blocks import Attention, FeedForward, GlobalPoolConv, NestedBlock, Unit
from lightning_tasks.go.layers.heads import PolicyHead, ValueHead
from lightning_tasks.go.network import GoNetwork, MetadataEncoder

MAX_NAME_LENGTH = 96
_NOT_IN_NAMES = re.compile(r"[^A-Za-z0-9_-]")
_ENGINE_BLOCKS = ("regular", "bottlenest2", "bottlenest3", *TRANSFORMER_KINDS)
ENGINE_ACTIVATIONS = ("relu", "mish", "silu", "identity")
# Of TD score, score mean, score deviation, lead, variance time, and the short-term value and score errors.
OUTPUT_MULTIPLIERS = (20.0, 20.0, 20.0, 20.0, 40.0, 0.25, 150.0)
_EPSILON = 1e-20  # training's own is inside the running deviation already


def engine_name(text: str) -> str:
    """Return the nearest name that every engine accepts."""
    return _NOT_IN_NAMES.sub("_", text)[:MAX_NAME_LENGTH] or "model"


def why_not_exportable(arch: Architecture) -> str | None:
    """Return the reason why the engine cannot run an architecture, or None if it can."""
    kinds = [kind for _, kind in arch.block_kind]
    if arch.version < (oldest := 15 if arch.needs_version_17 else 14):
        return f"it is version {arch.version}, and such a network can be written from version {oldest} on"
    if arch.activation not in ENGINE_ACTIVATIONS:
        return f"the engine has no {arch.activation} activation, only relu, mish and silu"
    if other := next((kind for kind in kinds if kind.removesuffix(POOLING_SUFFIX) not in _ENGINE_BLOCKS), None):
        return f"the engine has no {other} block, only regular, nested bottleneck and transformer ones"
    if arch.use_attention_pool and any(kind.endswith(POOLING_SUFFIX) for kind in kinds):
        return "the engine has no attention pooling"
    if arch.mid_num_channels <= arch.gpool_num_channels:
        return "the engine needs more mid_num_channels than gpool_num_channels"
    return None


@torch.no_grad()
def engine_bytes(
    network: GoNetwork, name: str, as_version: int | None = None, logit_limit: float = LOGIT_BOUND_LIMIT
) -> bytes:
    """Return the uncompressed file. ``as_version=15`` writes a version 14 network in the later layout."""
    arch = network.arch
    if problem := why_not_exportable(arch):
        raise InputError(f"This network cannot be exported: {problem}. Train a kind that the engine can run.")
    if bad := first_non_finite(network.state_dict()):
        raise InputError(f"{bad} is not finite, so that run diverged. Export an earlier checkpoint.")
    native_version = 17 if arch.needs_version_17 else arch.version
    version = as_version or native_version
    if version != native_version and (native_version, version) != (14, 15):
        raise InputError(
            f"--as-version: a version {native_version} network cannot be written as {version}. Leave it out."
        )
    if network.metadata_encoder is not None and version < 15:
        raise InputError("--as-version: a metadata encoder needs version 15. Give --as-version 15.")
    if name != engine_name(name):
        raise InputError(f"--name: {name!r} is not accepted. Give up to {MAX_NAME_LENGTH} of A-Z, a-z, 0-9, _ and -.")
    writer = _Writer(arch, version)
    writer.network(network, name)
    for key, layer in network.named_modules():
        if isinstance(layer, Attention) and (bound := layer.logit_bound()) > logit_limit:
            raise InputError(
                f"The attention logits of {key} could reach {bound:,.0f}, and beyond {logit_limit:,.0f} an engine in "
                "half precision may read off-board points. Train with model.attn_logit_penalty_cap, or export with "
                "--ignore-attn-logit-bound."
            )
    return b"".join(writer.parts)


def write_engine_file(contents: bytes, path: Path) -> None:
    """Write the file atomically, and compress it if its name ends in ``.gz``."""
    with atomic_write(path) as file:
        file.write(gzip.compress(contents, compresslevel=6, mtime=0) if path.suffix.lower() == ".gz" else contents)


class _Writer:
    """Has a method for each kind of record, which appends that record to ``parts``."""

    def __init__(self, arch: Architecture, version: int) -> None:
        self.arch, self.version = arch, version
        self.parts: list[bytes] = []

    def tokens(self, *tokens: object) -> None:
        self.parts += [f"{token}\n".encode("ascii") for token in tokens]

    def floats(self, values: Tensor) -> None:
        values = values.detach().to("cpu", torch.float32)
        self.parts.append(b"@BIN@" + values.numpy().astype("<f4").tobytes() + b"\n")

    def conv(self, name: str, weight: Tensor) -> None:
        outputs, inputs, height, width = weight.shape
        self.tokens(name, height, width, inputs, outputs, 1, 1)
        self.floats(weight.permute(2, 3, 1, 0))

    def matrix(self, name: str, weight: Tensor) -> None:
        self.tokens(name, weight.shape[1], weight.shape[0])
        self.floats(weight.T)

    def activation(self, name: str, kind: str | None = None) -> None:
        self.tokens(name, f"ACTIVATION_{(kind or self.arch.activation).upper()}")

    def linear(self, name: str, bias_name: str, weight: Tensor, bias: Tensor) -> None:
        self.matrix(name, weight)
        self.tokens(bias_name, len(bias))
        self.floats(bias)

    def norm(self, name: str, norm: ScaleAndBias, activation_name: str) -> None:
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
        self.activation(activation_name)

    def network(self, network: GoNetwork, name: str) -> None:
        arch, has_reserved = self.arch, self.version >= 15
        self.tokens(name, self.version, INPUT_PLANES, GLOBAL_INPUTS, *OUTPUT_MULTIPLIERS)
        switches = (network.metadata_encoder is not None, arch.always_compute_pass_alive_under_suicide_rules)
        if has_reserved:
            self.tokens(*map(int, switches), *[0] * 6)
        mid, pooled = arch.mid_num_channels, arch.gpool_num_channels
        self.tokens("trunk", len(network.blocks), arch.trunk_num_channels, mid, mid - pooled, pooled, pooled)
        if has_reserved:
            self.tokens(int(arch.trunk_final_rmsnorm), *[0] * 5)
        self.conv("model.conv_spatial", network.conv_spatial.weight)
        self.matrix("model.linear_global", network.linear_global.weight)
        if network.metadata_encoder is not None:
            self.metadata_encoder("model.sgf_metadata_encoder", network.metadata_encoder)
        for index, block in enumerate(network.blocks):
            self.block(f"model.blocks.{index}", block)
        if isinstance(end := network.norm_trunkfinal, RMSTrunkEnd):
            self.tokens("model.norm_trunkfinal", len(end.beta), RMS_EPSILON, int(end.spatial), 0)
            self.floats(end.scale())
            self.floats(end.beta)
            self.activation("model.act_trunkfinal")
        else:
            self.norm("model.norm_trunkfinal", end, "model.act_trunkfinal")
        self.policy_head("model.policy_head", network.policy_head)
        self.value_head("model.value_head", network.value_head)

    def metadata_encoder(self, name: str, encoder: MetadataEncoder) -> None:
        self.tokens(name, METADATA_INPUTS)
        weights = (encoder.linear1.weight * encoder.feature_mask, encoder.linear2.weight)
        for number, weight, layer in zip((1, 2), weights, (encoder.linear1, encoder.linear2), strict=True):
            self.linear(f"{name}.mul{number}", f"{name}.bias{number}", weight, layer.bias)
            self.activation(f"{name}.act{number}")
        self.matrix(f"{name}.mul3", 0.5 * encoder.linear_output_to_trunk.weight)

    def block(self, name: str, block: nn.Module) -> None:
        if isinstance(block, Attention):
            self.attention(name, block)
        elif isinstance(block, FeedForward):
            hidden, width = block.ffn_linear1.weight.shape
            self.tokens("transformer_ffn_block", name, width, hidden, int(block.ffn_linear_gate is not None))
            self.rms_and_matrices(name, block, "norm")
        elif isinstance(block, NestedBlock):
            self.tokens("nested_bottleneck_block", name, len(block.blockstack))
            self.unit(f"{name}.normactconvp", block.normactconvp)
            for index, inner in enumerate(block.blockstack):
                self.block(f"{name}.blockstack.{index}", inner)
            self.unit(f"{name}.normactconvq", block.normactconvq)
        else:
            units = {key: unit for key, unit in block.named_children() if isinstance(unit, Unit)}
            self.tokens("ordinary_block" if units["normactconv1"].convpool is None else "gpool_block", name)
            for key, unit in units.items():
                self.unit(f"{name}.{key}", unit)

    def attention(self, name: str, block: Attention) -> None:
        shape = (block.heads, block.key_heads, block.query_width, block.value_width)
        self.tokens("transformer_attention_block", name, *shape, 1, int(block.theta is None))
        self.rms_and_matrices(name, block, "norm1")
        if block.theta is None:
            self.tokens(f"{name}.rope_freqs", *block.rope_freqs.shape)
            self.floats(block.rope_freqs)
        else:
            self.tokens(f"{name}.rope_theta", block.theta)

    def rms_and_matrices(self, name: str, block: nn.Module, norm: str) -> None:
        scale = block.get_parameter(f"{norm}.weight")
        self.tokens(f"{name}.{norm}", len(scale), RMS_EPSILON)
        self.floats(scale)
        for key, layer in block.named_children():
            if isinstance(layer, nn.Linear):
                self.matrix(f"{name}.{key}", layer.weight)

    def unit(self, name: str, unit: Unit) -> None:
        self.norm(f"{name}.norm", unit.norm, f"{name}.act")
        if not isinstance(pooled := unit.convpool, GlobalPoolConv):
            self.conv(f"{name}.conv", unit.kernel())
            return
        self.conv(f"{name}.convpool.conv1r", pooled.conv1r.weight)
        self.conv(f"{name}.convpool.conv1g", pooled.conv1g.weight)
        self.norm(f"{name}.convpool.normg", pooled.normg, f"{name}.convpool.actg")
        self.matrix(f"{name}.convpool.linear_g", pooled.linear_g.weight)

    def policy_head(self, name: str, head: PolicyHead) -> None:
        # The policy and the short-term optimistic one, then the q-values.
        played = [0, 5, 6, 7] if self.arch.has_q_values else [0, 5]
        self.tokens(name)
        if self.version >= 17:
            self.tokens(len(played), 0, 0, 0)
        self.conv(f"{name}.conv1p", head.conv1p.weight)
        self.conv(f"{name}.conv1g", head.conv1g.weight)
        self.norm(f"{name}.biasg", head.biasg, f"{name}.actg")
        self.matrix(f"{name}.linear_g", head.linear_g.weight)
        self.norm(f"{name}.bias2", head.bias2, f"{name}.act2")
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
        self.linear(f"{name}.linear_pass", f"{name}.linear_pass_bias", first, bias)
        self.activation(f"{name}.act_pass", activation)
        self.matrix(f"{name}.linear_pass2", second)

    def value_head(self, name: str, head: ValueHead) -> None:
        value, misc, more = head.linear_valuehead, head.linear_miscvaluehead, head.linear_moremiscvaluehead
        self.tokens(name)
        if self.version >= 17:
            self.tokens(0, 0, 0)
        self.conv(f"{name}.conv1", head.conv1.weight)
        self.norm(f"{name}.bias1", head.bias1, f"{name}.act1")
        self.linear(f"{name}.linear2", f"{name}.bias2", head.linear2.weight, head.linear2.bias)
        self.activation(f"{name}.act2")
        self.linear(f"{name}.linear_valuehead", f"{name}.bias_valuehead", value.weight, value.bias)
        weight, bias = torch.cat([misc.weight[:4], more.weight[:2]]), torch.cat([misc.bias[:4], more.bias[:2]])
        self.linear(f"{name}.linear_miscvaluehead", f"{name}.bias_miscvaluehead", weight, bias)
        self.conv(f"{name}.conv_ownership", head.conv_ownership.weight)
