"""Reading of training settings."""

import pytest

from demorphctl.errors import InputError
from demorphctl.training.config import read_training_config


def test_settings_take_precedence_in_the_order_override_file_preset(tmp_path):
    path = tmp_path / "run.toml"
    path.write_text('data = "people"\npreset = "compact"\nbatch_size = 3\nepochs = 5')
    config = read_training_config(path, epochs=7, batch_size=None)
    assert config.epochs == 7
    assert config.batch_size == 3
    assert config.schedule == "cosine"
    assert config.data == tmp_path / "people"


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("learning_rat = 1", "learning_rat"),
        ("identity_weight = 2", "identity_weight=2"),
        ('identity_matcher = "matcher"', "identity_matcher needs aligned crops"),
        ('encoder = "mixture"', "encoder='mixture' needs preset='compact'"),
        ("image_size = 128", "image_size=128 needs preset='compact'"),
        ("aged_references = 0.5", "aged_references=0.5"),
        ('preset = "compact"\nimage_size = 128', "set image_size to 256"),
    ],
)
def test_invalid_setting_is_rejected_by_name(tmp_path, text, expected_message):
    path = tmp_path / "run.toml"
    path.write_text(f'data = "."\n{text}')
    with pytest.raises(InputError, match=expected_message):
        read_training_config(path)
