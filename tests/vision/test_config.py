"""Settings that cannot work are refused by their config, under their key."""

import pytest
from torch import nn

from lightning_tasks import VisionConfig
from lightning_tasks.core.errors import SettingError
from lightning_tasks.datamodules import VisionDataConfig


@pytest.mark.parametrize(
    ("build", "settings", "key"),
    [
        (VisionConfig, {"criterion": "arcfac"}, "criterion"),
        (VisionConfig, {"criterion": nn.NLLLoss(), "label_smoothing": 0.1}, "label_smoothing"),
        (VisionConfig, {"criterion": nn.NLLLoss(), "criterion_args": {"weight": [1]}}, "criterion_args"),
        (VisionConfig, {"cache_features": True}, "cache_features"),
        (VisionConfig, {"cache_features": True, "freeze_backbone": True, "mixup_alpha": 1}, "cache_features"),
        (VisionConfig, {"classes": ["a", "a"]}, "classes"),
        (VisionConfig, {"classes": ["a", "b"], "num_classes": 1}, "classes"),
        (VisionConfig, {"std": [0]}, "std"),
        (VisionDataConfig, {"contrast_range": [2, 1]}, "contrast_range"),
        (VisionDataConfig, {"white_level": 5, "black_level": 9}, "white_level"),
        (VisionDataConfig, {"class_names": []}, "class_names"),
        (VisionDataConfig, {"format": "csv"}, "format"),
        (VisionDataConfig, {"format": "folders", "labels_path": "a.csv"}, "labels_path"),
        (VisionDataConfig, {"format": "idx", "use_tfrecords": True}, "use_tfrecords"),
    ],
)
def test_a_bad_setting_is_refused(build, settings, key):
    with pytest.raises(SettingError) as refused:
        build(**settings)
    assert refused.value.key == key
