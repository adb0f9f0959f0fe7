"""The packed cache: its attention, what a step costs, and replaying a step."""

from contextlib import contextmanager
from copy import deepcopy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.gpu_check import serving
from benchmarks.gpu_check.jobs import Case
from benchmarks.gpu_check.serving import WARM_UP_STEPS, captured, greedy_step
from lightning_tasks import InputError
from lightning_tasks.memory import H2O, KeyDiff, Recency, SnapKV, evicting
from lightning_tasks.memory.cache import packed as packed_module
from lightning_tasks.memory.cache.attention import cache_argument
from lightning_tasks.memory.cache.packed import ROOM, Packed
from lightning_tasks.memory.cache.pages import PAGE
from lightning_tasks.memory.cache.store import Store
from tests.devices.simulated import NAME, install
from tests.memory.support import (
    MODELS,
    SAME_SUMS_IN_ANOTHER_ORDER,
    padded,
    random_distilled,
    random_model,
    random_tokens,
)
from tests.processes import Job

SEEN = 300
BFLOAT16 = {"atol": 2**-6, "rtol": 2**-6}  # it has 8 bits


def check_attention(lengths, passes, window, device="cpu", dtype=torch.float32, **tolerance):
    """Each head keeps random tokens of a text, and must attend as a plain masked attention to that text does."""
    torch.manual_seed(0)
    heads, total = len(lengths), SEEN + sum(passes)
    query, keys, values = (torch.randn(2, count * heads, total, 8).to(dtype) for count in (3, 1, 1))
    visible, stores = torch.ones(heads, total, total, dtype=torch.bool).tril().triu(1 - (window or total)), []
    for head, length in enumerate(lengths):
        order = torch.randperm(SEEN)
        visible[head, SEEN:, order[length:]] = False
        whole = Store.of(keys.to(device), values.to(device), 0)
        stores.append(whole.indexed(slice(None), slice(head, head + 1), order[:length].sort().values.to(device)))
    options = {"attn_mask": visible.repeat_interleave(3, 0), "scale": 0.3, "enable_gqa": True}
    expected = functional.scaled_dot_product_attention(query.float(), keys.float(), values.float(), **options)
    packed, start = Packed.of(stores, SEEN), SEEN
    for count in passes:
        new = [part[:, :, start : start + count].to(device) for part in (query, keys, values)]
        packed = packed if packed.has_room(count) else packed.with_room(max(count, 20))
        packed.append(*new[1:])
        found = packed.attend(new[0], 0.3, window)
        assert_close(found.cpu().float(), expected[:, :, start : start + count], **tolerance)
        start += count


LENGTHS = st.lists(st.sampled_from([1, 2, PAGE - 1, PAGE, PAGE + 1, 250]), min_size=1, max_size=4)
PASSES = st.lists(st.sampled_from([1, 1, 2, 16, 17, 40]), min_size=1, max_size=5)
WINDOWS = st.sampled_from([None, 50, SEEN + 10, 999])


@given(LENGTHS, PASSES, WINDOWS)
def test_heads_of_any_lengths_attend_as_under_a_mask(lengths, passes, window):
    check_attention(lengths, passes, window, **SAME_SUMS_IN_ANOTHER_ORDER)


@pytest.mark.parametrize("window", [None, 50])
def test_heads_attend_in_bfloat16_too(window):
    check_attention([250, 1, PAGE, 70], [1, 1, 5, 300, 1], window, "cpu", torch.bfloat16, **BFLOAT16)


@contextmanager
def flash_attention_on_the_cpu():
    """Give torch's operator a CPU kernel that computes what its manual says, and checks what its CUDA kernel checks."""
    calls = []

    def kernel(query, keys, values, query_starts, starts, tokens, longest, _, is_causal, __, *, scale, seqused_k):
        assert {part.dtype for part in (query_starts, starts, seqused_k)} == {torch.int32}
        assert len(query_starts) == len(starts) == len(seqused_k) + 1 and seqused_k.max() <= longest
        assert query_starts.diff().max() == tokens and (seqused_k <= starts.diff()).all() and starts[-1] == len(keys)
        output = torch.empty_like(query)
        for number, length in enumerate(seqused_k.tolist()):
            asking, held = slice(*query_starts[number : number + 2]), slice(starts[number], starts[number] + length)
            mask = torch.ones(tokens, length, dtype=torch.bool).tril(length - tokens if is_causal else length)
            parts = (part.transpose(0, 1) for part in (query[asking], keys[held], values[held]))
            found = functional.scaled_dot_product_attention(*parts, mask, scale=scale, enable_gqa=True)
            output[asking] = found.transpose(0, 1)
        calls.append(tokens)
        return output, *(torch.empty(0) for _ in range(4))

    with torch.library._scoped_library("aten", "IMPL") as library, pytest.MonkeyPatch.context() as patch:
        library.impl("_flash_attention_forward", kernel, "CPU")
        patch.setattr(packed_module, "can_attend_ragged", lambda query: True)
        yield calls


@given(LENGTHS, PASSES, WINDOWS)
def test_flash_attention_is_called_once_for_all_heads_and_rows(lengths, passes, window):
    with flash_attention_on_the_cpu() as calls:
        check_attention(lengths, passes, window, **SAME_SUMS_IN_ANOTHER_ORDER)
    assert calls == passes or window in (50, SEEN + 10)


def test_one_long_head_does_not_lengthen_the_others():
    stores = [Store.of(*torch.randn(2, 1, 1, length, 8), 0) for length in (5000, 3, 3, 3)]
    packed, token_bytes = Packed.of(stores, 5000), 2 * 8 * 4
    assert packed.nbytes == 5009 * token_bytes
    assert packed.with_room(ROOM).nbytes <= (5009 + 4 * (ROOM + PAGE) + PAGE) * token_bytes


class Recording(TorchDispatchMode):
    """Notes each operator with its tensors, and can run them again without Python, as a CUDA graph does."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.calls.append((operator, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, result in self.calls:
            assert torch.Tag.data_dependent_output not in operator.tags, f"{operator} reads from the device"
            if not operator.is_view:
                for held, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                    held.copy_(new.clone())


def recorded(step):
    """Like ``captured``, but for the CPU, where the recorded step has also been run."""
    for _ in range(WARM_UP_STEPS - 1):
        step()
    with Recording() as recording:
        step()
    return recording.replay


@torch.no_grad()
def test_more_heads_take_no_more_operators_and_a_step_copies_no_cache():
    def operators(heads):
        model = random_model("llama", num_attention_heads=16, num_key_value_heads=heads)
        with evicting(model, random_distilled(200, heads=heads, head_size=model.config.head_dim)) as eviction:
            with Recording() as pruning:
                model(random_tokens(1, 400))
            step = greedy_step(model, eviction.cache, random_tokens(1, 1), torch.tensor([[400]]))
            step()
            with Recording() as decoding:
                step()
        made = [result for operator, *_, result in decoding.calls if not operator._schema.returns[0].alias_info]
        keys_of_a_layer = heads * 200 * 8
        assert heads < 8 or max(part.numel() for part in tree_leaves(made)) < keys_of_a_layer
        return len(pruning.calls), len(decoding.calls)

    assert operators(4) == operators(8)


@torch.no_grad()
def test_decoded_tokens_are_scored_as_if_they_had_come_in_one_pass():
    model, tokens, scores = random_model("llama"), random_tokens(2, 30 + ROOM), []
    for size in (1, ROOM):
        updates = []
        with evicting(model, random_distilled(12), on_update=updates.append) as eviction:
            model(tokens[:, :30])
            for start in range(30, 30 + ROOM, size):
                if start == 40:
                    eviction.cache.batch_select_indices(torch.tensor([1, 0]))
                swapped = tokens.flip(0) if start >= 40 else tokens
                model(swapped[:, start : start + size], **{cache_argument(model): eviction.cache})
        scores.append([update.verdict.scores.flip(0) if size == 1 else update.verdict.scores for update in updates[2:]])
    assert len(scores[0]) == 2
    assert_close(*scores, **SAME_SUMS_IN_ANOTHER_ORDER)


def check_replay(model, policy, inputs, capture, steps=40):
    """A replayed step gives the tokens of eager ones, and leaves a cache that goes on as theirs does."""
    with evicting(model, policy) as eviction, torch.no_grad():
        first = model.generate(**inputs, max_new_tokens=1)[:, -1:]
        read, results = eviction.cache, []
        for is_replayed in (False, True):
            cache, tokens, positions = deepcopy(read), first.clone(), inputs["attention_mask"].sum(1, keepdim=True)
            step, found = greedy_step(model, cache, tokens, positions), []
            with cache.reserved(WARM_UP_STEPS + 1 + steps):
                for _ in range(0 if is_replayed else WARM_UP_STEPS):
                    step()
                advance = capture(step) if is_replayed else step
                for _ in range(steps):
                    advance()
                    found.append(tokens.clone())
            assert cache.seen == positions.flatten().tolist()
            assert cache.get_seq_length() == read.get_seq_length() + WARM_UP_STEPS + steps
            for _ in range(ROOM):
                step()
                found.append(tokens.clone())
            results.append((found, cache.positions()))
    assert_close(*results)
    assert len(torch.cat(found).unique()) > 3


@pytest.mark.parametrize(("family", "settings"), MODELS)
def test_a_decoding_step_can_be_replayed_without_python(family, settings):
    policy = random_distilled(12, heads=4 if family.startswith("gpt") else 2)
    # GPT-2 looks for its padding token on the host, except under a real capture.
    model = random_model(family, tie_word_embeddings=False, pad_token_id=None, **settings)
    check_replay(model, policy, padded([40, 23, 40]), recorded)


@pytest.mark.parametrize("policy", [random_distilled(12), Recency(12, 16)], ids=["distilled", "recency"])
def test_a_step_with_flash_attention_can_be_replayed(policy):
    with flash_attention_on_the_cpu() as calls:
        check_replay(random_model("llama"), policy, padded([40, 40]), recorded)
    assert calls


@pytest.mark.parametrize("runner", [serving.OURS, serving.STOCK])
def test_both_sides_of_the_gpu_checks_graph_can_be_replayed(runner, monkeypatch):
    monkeypatch.setattr(serving, "captured", recorded)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    side, prompt = serving._side(runner, Case("memory", "cpu"), 4096)
    side.read(prompt)
    assert serving._decode_captured(side, 2) > 0


@torch.no_grad()
def test_what_cannot_be_reserved_is_refused():
    model = random_model("llama")
    for policy in (H2O(8, 16), SnapKV(8)):
        with evicting(model, policy) as eviction:
            model(random_tokens(1, 20))
            with pytest.raises(InputError, match="cannot be captured"), eviction.cache.reserved(4):
                pass
    with evicting(model, random_distilled(8)) as eviction:
        model(random_tokens(1, 20))
        for advance, message in ((lambda step: step, "room for 4 more tokens"), (recorded, "than the 4 reserved")):
            step = greedy_step(model, cache := deepcopy(eviction.cache), random_tokens(1, 1), torch.tensor([[20]]))
            with pytest.raises(InputError, match=message), cache.reserved(4):
                again = advance(step)
                for _ in range(5):
                    again()


def prune_on_a_device():
    device, tokens = install(), random_tokens(2, 50)
    for policy in (random_distilled(10, 16), KeyDiff(10, 16), SnapKV(10, 16), Recency(10, 16)):
        kept = []
        for name in ("cpu", NAME):
            model = random_model("llama").to(name)
            with evicting(model, policy) as eviction:
                model.generate(tokens.to(name), max_new_tokens=20)
            reads = [wait for wait in device.waits if wait.startswith("read at cache/")]
            assert not reads, (policy, reads)
            kept.append(eviction.cache.positions(1))
            device.waits.clear()
        assert_close(*kept)
    model = random_model("gemma3_text").to(NAME)
    inputs = {name: part.to(NAME) for name, part in padded([40, 23]).items()}
    with evicting(model, random_distilled(10)) as eviction:
        first, positions = model.generate(**inputs, max_new_tokens=1)[:, -1:], inputs["attention_mask"].sum(1)[:, None]
        step = greedy_step(model, eviction.cache, first, positions)
        with eviction.cache.reserved(2):
            step(), device.waits.clear(), step()
            assert not device.waits


@pytest.mark.slow
def test_pruning_and_decoding_read_nothing_from_the_device():
    Job(prune_on_a_device).finish()


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 50])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_on_a_gpu_heads_of_any_lengths_attend_as_under_a_mask(dtype, window):
    tolerance = BFLOAT16 if dtype == torch.bfloat16 else SAME_SUMS_IN_ANOTHER_ORDER
    with Recording() as recording:
        check_attention([250, 1, PAGE, 70], [1, 1, 5, 300, 1], window, "cuda", dtype, **tolerance)
    is_flash = any(operator is torch.ops.aten._flash_attention_forward.default for operator, *_ in recording.calls)
    assert is_flash == (dtype == torch.bfloat16 and window is None and torch.cuda.get_device_capability() >= (8, 0))


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_on_a_gpu_a_decoding_step_is_captured_in_a_graph(family, dtype):
    inputs = {name: part.cuda() for name, part in padded([40, 23, 40]).items()}
    model = random_model(family, tie_word_embeddings=False).to("cuda", dtype)
    check_replay(model, random_distilled(12), inputs, captured)
