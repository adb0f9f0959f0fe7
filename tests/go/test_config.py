"""Bad settings of the Go task, its data and its commands, each refused by its Config."""

import pytest

from lightning_tasks import GoConfig
from lightning_tasks.core.errors import SettingError
from lightning_tasks.datamodules import GoDataConfig
from lightning_tasks.datamodules.go.sgf.conversion import Converter
from lightning_tasks.datamodules.go.sgf.rules import RULES
from lightning_tasks.datamodules.go.shuffler import Shuffler
from lightning_tasks.go.commands.flags import PlayConfig
from lightning_tasks.go.engine.games import Match
from lightning_tasks.go.loop_config import LoopConfig


@pytest.mark.parametrize(
    ("config_class", "settings", "key"),
    [
        (GoConfig, {"kind": "b6c69"}, "kind"),
        (GoConfig, {"architecture": {"trunk_num_channels": 0}}, "architecture.trunk_num_channels"),
        (GoConfig, {"architecture": {"bnorm_use_gamma": 1}}, "architecture.bnorm_use_gamma"),
        (GoConfig, {"kind": None, "architecture": {"version": 15}}, "architecture.norm_kind"),
        (GoConfig, {"td_value_loss_scales": [1, 1]}, "td_value_loss_scales"),
        (GoConfig, {"td_value_loss_scales": [1, 1, -1]}, "td_value_loss_scales"),
        (GoConfig, {"optimizer": "adam"}, "optimizer"),
        (GoConfig, {"gnorm_clip_scale": 0}, "gnorm_clip_scale"),
        (GoDataConfig, {"live": True}, "path"),
        (GoDataConfig, {"no_repeat_files": True}, "no_repeat_files"),
        (GoDataConfig, {"sgf_rules": "swiss"}, "sgf_rules"),
        (GoDataConfig, {"val_fraction": 1}, "val_fraction"),
        (LoopConfig, {"cheap_share": 1}, "cheap_share"),
        (LoopConfig, {"visits": 4, "cheap_visits": 5}, "cheap_visits"),
        (LoopConfig, {"gate_score": 2}, "gate_score"),
        (LoopConfig, {"gate_visits": 0}, "gate_visits"),
        (Match, {"komi": 6.2}, "komi"),
        (PlayConfig, {"human_profile": "5k, or so"}, "human_profile"),
        (Shuffler, {"keep_target_rows": "some"}, "keep_target_rows"),
    ],
)
def test_a_bad_setting_is_named(config_class, settings, key):
    with pytest.raises(SettingError) as raised:
        config_class(**settings)
    assert raised.value.key == key


def test_every_rule_set_can_be_named_in_any_letter_case():
    assert [Converter(rules=name.title()).rules for name in RULES] == list(RULES)
