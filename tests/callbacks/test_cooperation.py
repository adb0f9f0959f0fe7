"""Which weights are validated, saved and handed out, and the combinations that are refused."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from torch import nn

from benchmarks.short_runs.results import assert_identical, weights_differ
from lightning_tasks import InputError
from lightning_tasks.callbacks import (
    EMA,
    AdaptiveWeightDecay,
    BatchRenormSchedule,
    Lookahead,
    SafeCheckpoint,
    StagedLR,
    SWASnapshots,
    convert_batch_norm,
    load_averaged_weights,
    recompute_batch_norm,
)
from tests.callbacks.user_module import UserModule, copy_of, dataset, fit, loader, val_loader
from tests.support import quiet_trainer


def test_validation_sees_the_average_and_training_goes_on_from_the_live_weights():
    ema = EMA(0.9)
    module, watch, _ = fit(ema, Lookahead(k=2), val_check_interval=2)
    assert_identical(watch.validated[10], ema.averaged_state_dict(module))
    assert weights_differ(watch.validated[10], watch.live[10])
    assert_identical(copy_of(module), copy_of(fit(Lookahead(k=2), val_check_interval=2)[0]))


def test_validation_sees_the_slow_weights():
    _, watch, _ = fit(Lookahead(k=4))
    assert torch.equal(watch.validated[10]["layers.0.weight"], watch.live[8]["layers.0.weight"])
    assert not torch.equal(watch.live[10]["layers.0.weight"], watch.live[8]["layers.0.weight"])


def test_an_error_in_validation_leaves_the_live_weights():
    class Failing(UserModule):
        def validation_step(self, batch, batch_idx):
            raise ZeroDivisionError

    module = Failing()
    with pytest.raises(ZeroDivisionError):
        fit(EMA(0.9), module=module)
    assert_identical(copy_of(module), copy_of(fit()[0]))


def test_the_average_from_a_checkpoint_is_the_callbacks():
    swa = SWASnapshots(period_samples=8)
    module, _, trainer = fit(swa)
    trainer.save_checkpoint("a.ckpt")
    assert_identical(load_averaged_weights("a.ckpt"), swa.averaged_state_dict(module))
    other = UserModule()
    swa.copy_to(other)
    assert_identical(copy_of(other), swa.averaged_state_dict(module))


def test_validating_a_checkpoint_gives_the_logged_score():
    best = ModelCheckpoint("best", monitor="val/loss")
    fit(EMA(0.9), best, enable_checkpointing=True)
    (scores,) = quiet_trainer(callbacks=[EMA(0.9)]).validate(UserModule(), val_loader(), best.best_model_path, False)
    assert scores["val/loss"] == float(best.best_model_score)


def test_no_average_yet_is_an_error():
    swa = SWASnapshots(period_samples=10**6)
    module, _, trainer = fit(swa)
    trainer.save_checkpoint("a.ckpt")
    for ask in (lambda: swa.copy_to(module), lambda: load_averaged_weights("a.ckpt")):
        with pytest.raises(InputError, match="yet"):
            ask()


def test_an_average_of_half_precision_weights_still_moves():
    ema, module = EMA(0.999), UserModule()
    start = module.layers[0].weight.detach().bfloat16().float()
    fit(ema, module=module, precision="bf16-true")
    assert (ema.average.tensors["layers.0.weight"] != start).float().mean() > 0.9


@pytest.mark.parametrize("renorm", [False, True])
def test_recomputed_statistics_are_the_mean_over_the_batches(renorm):
    network = nn.Sequential(nn.Dropout(0.5), nn.BatchNorm1d(5))
    network = convert_batch_norm(network) if renorm else network
    inputs = dataset().tensors[0]
    recompute_batch_norm(network, [(batch, None) for batch in inputs.split(8)])
    torch.testing.assert_close(network[1].running_mean, inputs.mean(dim=0))
    torch.testing.assert_close(network[1].running_var, inputs.view(5, 8, 5).var(dim=1).mean(dim=0))
    assert network.training and network[0].training and network[1].momentum == 0.1


@pytest.mark.parametrize(("limits", "like_training"), [((1, 0), True), ((1e6, 1e6), False)])
def test_renorm_lies_between_batch_and_running_statistics(limits, like_training):
    torch.manual_seed(0)
    inputs, plain = 3 * torch.randn(6, 4, 5, 5) + 2, nn.BatchNorm2d(4)
    nn.init.normal_(plain.weight), nn.init.normal_(plain.bias)
    layer = convert_batch_norm(nn.BatchNorm2d(4))
    layer.load_state_dict(plain.state_dict())
    layer.set_renorm_limits(*limits)
    torch.testing.assert_close(layer(inputs), plain.train(like_training)(inputs))


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        (lambda: [EMA(0.9), SWASnapshots(8, validate=True)], "would both swap"),
        (lambda: [EMA(0.9), WeightAveraging()], "would both swap"),
        (lambda: [StagedLR(group_factors={"head": 1})], "no parameter group is called head"),
    ],
)
def test_refused(callbacks, message):
    with pytest.raises(InputError, match=message):
        fit(*callbacks())


def test_a_callback_listed_twice_by_the_module_is_refused():
    module = UserModule()
    module.configure_callbacks = lambda: [Lookahead(), Lookahead(k=2)]
    with pytest.raises(InputError, match="List it once"):
        fit(module=module)


@pytest.mark.parametrize("callback", [BatchRenormSchedule, lambda: AdaptiveWeightDecay(groups=[1])])
def test_with_nothing_to_act_on_a_callback_says_so_and_stands_aside(callback):
    def plain():
        module = UserModule()
        module.layers[1] = nn.BatchNorm1d(8)
        return module

    with pytest.warns(UserWarning, match="stands aside"):
        module = fit(callback(), module=plain())[0]
    assert_identical(copy_of(module), copy_of(fit(module=plain())[0]))


def test_a_callback_added_on_resume_says_so(capsys):
    fit(SafeCheckpoint("run"), enable_checkpointing=True)
    ema = EMA(0.9)
    fit(ema, SafeCheckpoint("run"), enable_checkpointing=True, max_epochs=2, ckpt_path="run/last.ckpt")
    assert "EMA is new to this run" in capsys.readouterr().out
    assert ema.updates == 10


def test_the_scheduled_rate_is_back_after_fit():
    _, _, trainer = fit(Lookahead(scale_lr=True), StagedLR(scale=2, group_factors={"1": 0.1}))
    assert [group["lr"] for group in trainer.optimizers[0].param_groups] == pytest.approx([0.04, 0.002])
    assert not trainer.optimizers[0]._optimizer_step_pre_hooks


def test_after_fit_the_average_is_validated_until_the_user_loads_other_weights():
    module, watch, trainer = fit(EMA(0.9))
    averaged = watch.validated.pop(10)
    trainer.validate(module, val_loader(), verbose=False)
    assert_identical(watch.validated[10], averaged)
    module.load_state_dict(UserModule().state_dict())
    trainer.validate(module, val_loader(), verbose=False)
    assert_identical(watch.validated[10], copy_of(UserModule()))


def test_a_lazy_layer_is_averaged_from_the_second_epoch():
    module, ema = UserModule(), EMA(0.9)
    module.layers[4] = nn.LazyLinear(1)
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 0.01)
    quiet_trainer(max_epochs=2, callbacks=[ema]).fit(module, loader(), val_loader())
    assert not torch.equal(ema.average.tensors["layers.4.weight"], module.layers[4].weight)
