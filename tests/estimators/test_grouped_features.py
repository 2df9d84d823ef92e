"""Groups that are empty, tiny or collinear, with absorbed effects, constraints or a penalty."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import qrci
from qrci import QuantReg, errors


@pytest.fixture
def stores(mixed_dtype_frame):
    names = np.repeat(["regular", "one price", "tiny", "empty"], [120, 70, 2, 8])
    data = mixed_dtype_frame.assign(store=names)
    data.loc[data.store == "one price", "x"] = 2.5
    data.loc[data.store == "empty", "y"] = np.nan
    return data


def test_column_absorbed_in_one_group_leaves_its_other_coefficients(stores, tmp_path):
    fits = QuantReg.from_formula("y ~ x + z | k", stores, by="store").fit(0.37)
    rows = stores[stores.store == "one price"]
    expected = QuantReg.from_formula("y ~ z | k", rows).fit(0.37)
    assert_allclose(fits.params.loc["one price"], [np.nan, expected.params["z"]])
    assert list(fits.reasons.index) == ["empty", "one price", "tiny"]
    fits.save(tmp_path / "fit.json")
    new = rows.head(2).assign(x=[2.5, 3])
    for result in (fits, qrci.load(tmp_path / "fit.json")):
        with pytest.warns(errors.PredictionWarning, match="1 of 2 rows"):
            assert_allclose(result.predict(new), [expected.predict(new).iloc[0], np.nan])


def test_constraint_on_a_collinear_column_fails_only_its_group(stores):
    fits = QuantReg.from_formula("y ~ x + z", stores, by="store").fit(constraints="x + z >= 4")
    assert_allclose(fits.params.loc["regular", ["x", "z"]].sum(), 4)
    assert "'x + z >= 4' involves a collinear" in fits.reasons["one price"]


def test_invalid_argument_raises_and_is_not_reported_by_group(stores):
    model = QuantReg.from_formula("y ~ x + z", stores, by="store")
    with pytest.raises(errors.InputError, match="infeasible"):
        model.fit(constraints="z >= 2, z <= 1")
    with pytest.raises(errors.InputError, match="Unknown term 'w'"):
        model.fit_regularized(unpenalized="w")
    with pytest.raises(errors.InferenceError, match="unpenalized="):
        model.fit_regularized(alpha=0.01).summary_frame()
