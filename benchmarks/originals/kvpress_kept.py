"""The tokens that kvpress keeps of one prompt. Arguments: the model, its tokens as JSON, and the cache's size."""

import json
import sys
from unittest.mock import MagicMock

sys.modules["kernels"] = None  # its older transformers cannot use a newer one
sys.modules["datasets"] = MagicMock(__spec__=sys.__spec__)  # only presses that are not used here need it

import torch  # noqa: E402
from kvpress import AdaKVPress, ExpectedAttentionPress, KeyDiffPress, SnapKVPress  # noqa: E402
from transformers import AutoModelForCausalLM  # noqa: E402

name, tokens, size = sys.argv[1], torch.tensor([json.loads(sys.argv[2])]), int(sys.argv[3])
model, ratio = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), 1 - size / tokens.shape[1]
presses = {
    "snapkv": AdaKVPress(SnapKVPress(ratio, window_size=min(64, size // 2))),
    "keydiff": AdaKVPress(KeyDiffPress(ratio), alpha_safeguard=1),  # equal budgets, and it notes what it drops
    "expected_attention": AdaKVPress(ExpectedAttentionPress(ratio)),
}
found = {}
for rule, press in presses.items():
    with torch.no_grad(), press(model):
        model(tokens)
    found[rule] = []
    for layer in model.model.layers:
        is_kept = torch.ones(1, model.config.num_key_value_heads, tokens.shape[1], dtype=torch.bool)
        is_kept[layer.self_attn.masked_key_indices] = False
        found[rule].append([head.nonzero().flatten().tolist() for head in is_kept[0]])
print(json.dumps(found))
