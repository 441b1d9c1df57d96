"""The search accuracy that an encoder's run logs."""

import numpy as np
import pytest
import torch

from demorphctl.errors import InputError
from demorphctl.faces.face import encode_jpeg
from demorphctl.training.encoder.search_trial import SearchTrial, score_search


@pytest.mark.parametrize("seed", range(3))
def test_accuracy_is_the_fraction_of_morphs_that_contain_their_hidden_subject(seed):
    generator = torch.Generator().manual_seed(seed)
    gallery = torch.randn(300, 256, generator=generator)
    applicants = torch.arange(100)
    hidden = torch.where(applicants < 40, applicants + 100, -1)
    probes = gallery[applicants] + 0.1 * torch.randn(100, 256, generator=generator)
    probes[:30] += gallery[hidden[:30]]
    probes[30:40] += gallery[200:210]
    measures = score_search(torch.cat([probes, gallery]), applicants, hidden)
    assert measures["hidden_found"] == pytest.approx(0.75)
    assert measures["hidden_swept"] == pytest.approx(0.75)


def test_trial_file_must_index_its_gallery(tmp_path):
    image = np.frombuffer(encode_jpeg(np.zeros((112, 112, 3), np.uint8), 90), np.uint8)
    arrays = {"data": np.tile(image, 6), "offsets": np.arange(7) * len(image), "applicant": [0, 1]}
    np.savez(tmp_path / "valid.npz", **arrays, hidden=[3, -1])
    np.savez(tmp_path / "invalid.npz", **arrays, hidden=[4, -1])
    assert SearchTrial.read_file(tmp_path / "valid.npz").crops.shape == (6, 3, 112, 112)
    with pytest.raises(InputError, match="indices"):
        SearchTrial.read_file(tmp_path / "invalid.npz")
