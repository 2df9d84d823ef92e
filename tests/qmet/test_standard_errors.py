"""The tails of `marginal_fit`'s t values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from qrci import QuantReg, errors, qmet


@pytest.mark.parametrize("tau", [0.1, 0.9])
def test_null_genotypes_have_normal_tails(tau):
    rng, frequencies = np.random.default_rng(0), np.geomspace(0.005, 0.5, 20_000)
    X = rng.binomial(2, frequencies, (600, 20_000)).astype(np.int8)
    with pytest.warns(errors.InferenceWarning):
        t = qmet.marginal_fit(rng.lognormal(size=600), X, tau)["t"].abs()
    assert (t > 4.5).sum() <= 3
    assert (t.dropna() > 1.96).mean() < 0.055
    assert_allclose(t.median(), 0.674, rtol=0.2)  # the median of |N(0, 1)|
    assert t[frequencies > 0.05].notna().all()
    assert t[X.sum(axis=0) < 10].isna().all()


@pytest.mark.parametrize(("row_count", "slope"), [(2000, 1.0), (60, 20.0)])
def test_large_effect_keeps_nid_standard_error(row_count, slope):
    rng = np.random.default_rng(0)
    x = rng.binomial(2, 0.3, row_count) + rng.normal(size=row_count) / 10
    y = slope * x + rng.normal(size=row_count)
    expected = QuantReg(y, np.column_stack([np.ones(row_count), x])).fit(0.6).infer("nid").bse
    assert_allclose(qmet.marginal_fit(y, x, 0.6)["se"], expected.iloc[1], rtol=0.1)


def test_null_t_values_are_bounded_for_capped_response():
    rng = np.random.default_rng(0)
    y, X = rng.lognormal(size=1500).clip(None, 2.2), rng.random((1500, 2000)) < 0.02
    with pytest.warns(errors.InferenceWarning):
        assert qmet.marginal_fit(y, X, 0.75)["t"].abs().max() < 4.5
