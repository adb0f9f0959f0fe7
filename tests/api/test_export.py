"""Each export runs in a process that cannot import this package."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import lightning_tasks as lt
from benchmarks.short_runs.inputs import write_pictures
from lightning_tasks.go.network import PREDICTED
from tests.handwriting.support import quick_handwriting
from tests.lorenz.support import quick_lorenz
from tests.support import quick_go
from tests.vision.support import folder_run

pytestmark = pytest.mark.slow
RUN_ALL = """
import json, sys
sys.modules["lightning_tasks"] = sys.modules["lightning"] = None
import onnxruntime, torch
from safetensors.torch import load_file

for name, (inputs, expected) in torch.load("cases.pt").items():
    about = json.load(open(f"{name}.json"))
    assert list(about["inputs"]) == list(inputs) and len(about["outputs"]) == len(expected)
    outputs = torch.export.load(f"{name}.pt2").module()(*inputs.values())
    session = onnxruntime.InferenceSession(f"{name}.onnx")
    results = [
        list(outputs) if isinstance(outputs, tuple) else [outputs],
        [torch.tensor(out) for out in session.run(about["outputs"], {k: v.numpy() for k, v in inputs.items()})],
    ]
    weights = load_file(f"{name}.safetensors")
    if name == "timm":
        import timm
        network = timm.create_model(about["model"], num_classes=len(about["classes"]), **about["network_args"])
        network.load_state_dict(weights)
        results.append([network.eval()(*inputs.values()) / about["temperature"]])
    for result in results:
        torch.testing.assert_close(result, expected, atol=1e-4, rtol=1e-3)  # other kernels, folded batch norms
    print(name, len(results), len(weights) > 2)
"""


@pytest.mark.long
def test_each_format_runs_without_this_package(command):
    timm = ["--model.name=test_resnet", "--model.network_args=null", "--model.weight_standardization=true"]
    runs = {
        "timm": folder_run(write_pictures("pictures"), *timm, "--data.image_size=40", "--ema.decay=0.5"),
        "margin": folder_run("pictures", "--model.criterion=cosface"),
        "go": quick_go(),
        "unet": quick_lorenz("--data.standardize=per_site"),
        "bilinear": quick_lorenz("--model.name=bilinear", "--model.network_args=null", "--model.dropout=null"),
        "pen": quick_handwriting(),
    }
    inputs = {
        "timm": {"images": torch.randn(3, 3, 40, 40)},
        "margin": {"images": torch.randn(1, 3, 8, 8)},
        "unet": {"states": torch.randn(3, 8)},
        "bilinear": {"states": torch.randn(5, 8)},
        "pen": {"tokens": torch.randint(525, (3, 31)), "text_ids": torch.randint(7, (3, 16))},
        "go": {
            "planes": torch.rand(3, 22, 9, 9).round().index_fill(1, torch.tensor(0), 1),
            "global_inputs": torch.rand(3, 19),
        },
    }
    cases = {}
    for name, options in runs.items():
        command("fit", *options, f"--name={name}")
        for suffix in ("safetensors", "pt2", "onnx"):
            assert not command("export", f"--from=runs/{name}", f"--out={name}.{suffix}").err
        task = lt.load(f"runs/{name}").requires_grad_(False)
        given = inputs[name].values()
        outputs = task.logits(*given) / task.temperature if isinstance(task, lt.VisionTask) else task(*given)
        cases[name] = inputs[name], [getattr(outputs[0], key) for key in PREDICTED] if name == "go" else [outputs]
    torch.save(cases, "cases.pt")
    result = subprocess.run([sys.executable, "-c", RUN_ALL], capture_output=True, text=True)
    assert result.stdout.splitlines() == [
        "timm 3 True",
        "margin 2 True",
        "go 2 True",
        "unet 2 True",
        "bilinear 2 True",
        "pen 2 True",
    ], result.stderr
    about = json.loads(Path("timm.json").read_text())
    assert about["classes"] == ["blue", "green", "red"] and about["weights"] == "averaged"
    assert [about["preprocessing"][key] for key in ("center_crop", "mean", "std")] == [40, [0.5] * 3, [0.2] * 3]


def test_an_export_overwrites_nothing_but_an_export(command):
    command("fit", *quick_go("--name=a"))
    Path("config.json").write_text('{"mine": 1}')
    assert "would overwrite config.json" in command("export", "--from=runs/a", "--out=config.safetensors", expect=2).err
    assert ".safetensors, .pt2 or .onnx" in command("export", "--from=runs/a", "--out=net.bin", expect=2).err
    assert "runs/a/exports/model.safetensors" in command("export", "--from=runs/a").out
    assert lt.export("runs/a", "new folder/Net.SAFETENSORS", weights="live").is_file()
    with pytest.raises(lt.InputError, match="no such run"):
        lt.export("absent", "net.pt2")
