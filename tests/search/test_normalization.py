import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from demorphctl.search.normalization import EmbeddingNormalizer
from demorphctl.search.templates import TemplateLayout


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(0, 1000), st.floats(0.1, 0.9))
def test_residual_of_mixture_equals_residual_of_other_contributor(seed, alpha):
    layout = TemplateLayout(matcher_dim=16, texture_dim=40)
    normalizer = EmbeddingNormalizer.fit(np.empty((0, layout.template_dim)), layout)
    known, hidden = normalizer.center_and_normalize(np.random.default_rng(seed).normal(size=(2, layout.template_dim)))
    mixture = normalizer.center_and_normalize((1 - alpha) * known + alpha * hidden)
    residual = normalizer.compute_residual(mixture, known)
    expected = normalizer.compute_residual(hidden, known)
    for columns in layout.channels.values():
        assert residual[columns] == pytest.approx(expected[columns], abs=1e-4)
        assert residual[columns] @ known[columns] == pytest.approx(0, abs=1e-4)
