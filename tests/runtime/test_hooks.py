"""What a workload and the runtime owe each other, and our tasks on a user's own DataModule."""

import inspect
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch.utils.data import DataLoader, TensorDataset

import lightning_tasks as lt
from benchmarks.short_runs.inputs import WORKLOADS
from benchmarks.short_runs.results import checkpoint_of, weights_differ
from lightning_tasks import datamodules
from lightning_tasks.cli.main import main
from lightning_tasks.memory import Prompt, Scoring
from lightning_tasks.runtime.hooks import data_hooks, is_default, task_hooks
from tests.processes import Job, ddp_options
from tests.support import ROOT, quiet_trainer

CLASSES = [
    getattr(package, f"{workload.title()}{kind}")
    for workload in WORKLOADS
    for package, kind in ((lt, "Task"), (datamodules, "DataModule"))
]
HOOKS = {base: [name for name in dir(base) if name[0] != "_"] for base in (lt.TaskHooks, lt.DataModuleHooks)}


@pytest.mark.parametrize("cls", CLASSES, ids=lambda cls: cls.__name__)
def test_each_declared_setting_is_an_argument(cls):
    kinds = [name for name in dir(cls) if name.endswith("_settings") or name == "settings_of_path"]
    kinds.remove("unused_settings")
    declared = {name for kind in kinds for name in getattr(cls, kind) or ()}
    assert declared and declared <= inspect.signature(cls).parameters.keys()


def test_the_reference_page_has_every_hook_and_method():
    page = (ROOT / "docs/reference/hooks.md").read_text(encoding="utf-8")
    own = [name for name in vars(lt.Task) if name[0] != "_" and not hasattr(LightningModule, name)]
    names = [*HOOKS[lt.TaskHooks], *HOOKS[lt.DataModuleHooks], *own]
    assert [name for name in names if f"| `{name}`" not in page and f"| `{name}(" not in page] == []


def test_a_plain_module_keeps_its_own_hooks_and_gets_the_defaults():
    module = LightningModule()
    module.layer, module.headline_metrics, module.format_results = torch.nn.Linear(2, 3), ("mine",), True
    module.draw_figures = lambda datamodule, folder: ["drawn"]
    hooks = task_hooks(module)
    assert (hooks.headline_metrics, hooks.next_command) == (("mine",), "validate")
    assert hooks.describe() == "LightningModule, 9 parameters" and hooks.format_results({"a": 1}).split() == ["a", "1"]
    assert hooks.draw_figures(None, None) == ["drawn"] and not is_default(hooks.draw_figures)
    assert is_default(hooks.exportable) and data_hooks(None).check_input("fit") is None
    with pytest.raises(AttributeError, match="draw_figure"):
        hooks.draw_figure  # noqa: B018


class Colliding(LightningDataModule):
    """It has every name that one of our DataModules has, as a tensor."""

    def __init__(self):
        super().__init__()
        ours = {name for cls in CLASSES[1::2] for name in (*dir(cls), "standardize") if name[0] != "_"}
        for name in ours - {*dir(self), *HOOKS[lt.DataModuleHooks]} | {"check_input", "settings_changed"}:
            setattr(self, name, torch.zeros(3))

    def val_dataloader(self):
        return self.train_dataloader()


class Windows(Colliding):
    def __init__(self, shape: tuple[int, ...] = (3, 8)):
        super().__init__()
        self.windows = torch.randn(6, *shape, generator=torch.Generator().manual_seed(0))

    def train_dataloader(self):
        return DataLoader(TensorDataset(self.windows), 2)

    def predict_dataloader(self):
        return DataLoader(TensorDataset(self.windows[:, 0]), batch_size=4)


class Prompts(Colliding):
    def __init__(self, as_text: bool = False):
        super().__init__()
        facts = [("fox", "red"), ("owl", "gold"), ("cat", "blue"), ("dog", "pink")]
        texts = [f"{animal}={colour} {'hill ' * 40}{animal}?" for animal, colour in facts]
        prompts = [Prompt("mine", n, texts[n], (facts[n][1],), Scoring("contains", 1)) for n in range(len(facts))]
        self.items = texts if as_text else prompts

    def train_dataloader(self):
        return DataLoader(self.items, batch_size=2, collate_fn=list)

    predict_dataloader = train_dataloader


LORENZ = {"model": "LorenzTask", "model.name": "bilinear", "data": Windows, "trainer.max_epochs": 1}
MEMORY = {"model": "MemoryTask", "model.scorer": "mlp", "model.population": 2, "data": Prompts, "trainer.max_epochs": 1}


@pytest.mark.figures
@pytest.mark.parametrize("config", [LORENZ, MEMORY], ids=["lorenz", "memory"])
def test_a_task_runs_on_a_users_datamodule_whatever_its_attributes(config):
    run = lt.fit(config, {"checkpoint.longterm_every_n_steps": 1}, name="a")
    assert weights_differ(
        *(checkpoint_of(run.path, name)["state_dict"] for name in ("longterm-step-000000001", "last"))
    )
    assert lt.validate(config, {"name": "a"})["val/loss"] == pytest.approx(run.best["val/loss"])
    assert lt.predict(config, {"name": "a"}).stat().st_size and run.status == "finished"


@pytest.mark.parametrize("workload", WORKLOADS)
def test_no_task_takes_a_users_attribute_for_one_of_its_datamodules(workload):
    task = getattr(lt, f"{workload.title()}Task")(**({"name": "small16"} if workload == "vision" else {}))
    settings = dict(task.hparams)
    task.check_data(Colliding(), "fit")
    assert task.hparams == settings


@pytest.mark.parametrize(
    ("config", "need"),
    [
        (LORENZ | {"data.shape": [8]}, r"takes batches of shape \(N, 1 \+ leads, sites\)"),
        (LORENZ | {"data.shape": [3, 10], "model.name": "unet"}, "Give a multiple of 8"),
        (MEMORY | {"data.as_text": True}, "takes lists of lightning_tasks.memory.Prompt"),
    ],
    ids=["lorenz-shape", "lorenz-sites", "memory"],
)
def test_or_says_what_it_needs_of_it(config, need):
    with pytest.raises(lt.InputError, match=need):
        lt.fit(config)


@pytest.mark.slow
def test_memory_needs_the_same_prompts_on_all_ranks():
    options = ["fit", "--model=MemoryTask", "--model.scorer=mlp", "--model.population=2", f"--data={__name__}.Prompts"]
    options += ["--trainer.max_epochs=1", *ddp_options(2)]
    assert "Set trainer.use_distributed_sampler false" in Job(main, options, ranks=2).finish(expect=2)
    assert "Finished" in Job(main, [*options, "--trainer.use_distributed_sampler=false"], ranks=2).finish()


class Numbers(lt.Batches):
    batch_size = 2

    def __init__(self, total):
        self.total = total

    def count(self, world_size):
        return -(-self.total // (self.batch_size * world_size))

    def make(self, slot):
        return torch.tensor(slot.items(self.batch_size, self.total), dtype=torch.float32) + 1


class Summing(lt.Task):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), 0

    def training_step(self, batch, batch_idx):
        self.seen += 1
        return (self.weight * batch).sum()

    def create_optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def score_batch(self, batch):
        return {"mean": batch.sum(), "largest": batch.max()}, len(batch)

    def training_state(self):
        return {"seen": self.seen}

    def load_training_state(self, state, settings):
        self.seen = state["seen"]


def means_on_two_ranks():
    for total in (1, 5):  # the second rank has no item at all, and none of the last batch
        trainer = quiet_trainer(devices=2, strategy="ddp")
        (found,) = trainer.validate(Summing(), lt.ResumableLoader(Numbers(total)), verbose=False)
        assert found["val/mean"] == (total + 1) / 2


@pytest.mark.slow
def test_task_counts_each_item_once_and_scores_no_empty_shard():
    Job(means_on_two_ranks, ranks=2).finish()


def test_task_keeps_a_subclasss_training_state():
    trainer = quiet_trainer(max_epochs=1)
    trainer.fit(Summing(), lt.ResumableLoader(Numbers(6)))
    trainer.save_checkpoint("a.ckpt")
    quiet_trainer(max_epochs=2).fit(task := Summing(), lt.ResumableLoader(Numbers(6)), ckpt_path=Path("a.ckpt"))
    assert task.seen == 6
