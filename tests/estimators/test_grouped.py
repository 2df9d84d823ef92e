import numpy as np
import pandas as pd
import pytest
from degeneracy import check_groups
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from qrci import QuantReg, errors
from qrci._solver.refit import grouped

ignore_inference_warnings = pytest.mark.filterwarnings("ignore::qrci.errors.InferenceWarning")


@settings(max_examples=80)
@given(st.integers(0, 2**32))
def test_grouped_fits_match_highs_and_per_group_fits(seed):
    check_groups(seed)


def test_large_groups_are_fitted_by_the_general_solver(monkeypatch):
    monkeypatch.setattr(grouped, "_MAX_KERNEL_GROUP_COST", 100)
    for seed in range(10):
        check_groups(seed)


def test_kernel_fits_small_groups_without_the_general_solver(mixed_dtype_frame, monkeypatch):
    monkeypatch.delattr(grouped, "solve_problem")
    fits = QuantReg.from_formula("round(y) ~ k + a", mixed_dtype_frame, by="g").fit([0.5, 0.9])
    assert fits.reasons.empty


@ignore_inference_warnings
@pytest.mark.parametrize(
    ("options", "se_options"),
    [
        ({}, {"se": "nid"}),
        ({"weights": "x"}, {"se": "nid", "bandwidth": "bofinger"}),
        ({"freq_weights": "k"}, {"se": "nid"}),
        ({"groups": "k"}, {"n_boot": 49}),
        ({"time": "x"}, {"se": "ker"}),
    ],
)
def test_summary_frame_matches_per_group_fits(mixed_dtype_frame, options, se_options):
    taus = [0.7, 0.31]
    fits = QuantReg.from_formula("y ~ x + z", mixed_dtype_frame, by=["g", "b"], **options).fit(taus)
    table = fits.summary_frame(0.1, **se_options)
    assert table.index.names == ["g", "b", "tau", "term"]
    for key, rows in mixed_dtype_frame.groupby(["g", "b"]):
        group_fit = QuantReg.from_formula("y ~ x + z", rows, **options).fit(taus)
        expected = group_fit.infer(**se_options).summary_frame(0.1)
        assert_allclose(table.loc[key].drop(columns="note"), expected, 1e-7)
        assert_allclose(fits[key].params, group_fit.params)
        assert_allclose(fits.predict(rows, rearrange=True), group_fit.predict(rows, rearrange=True))


@pytest.fixture
def stores(mixed_dtype_frame):
    """One valid group, and groups with a constant x, too few rows and no complete row."""
    store = np.repeat(["valid", "one price", "tiny", "empty"], [120, 70, 2, 8])
    data = mixed_dtype_frame.assign(store=store)
    data.loc[data.store == "one price", "x"] = 2.5
    data.loc[data.store == "empty", "y"] = np.nan
    return data


def test_inestimable_group_coefficients_are_nan_with_a_reason(stores):
    fits = QuantReg.from_formula("y ~ x + z", stores, by="store").fit(0.37)
    estimate_counts = fits.params.notna().sum(axis=1).to_dict()
    assert estimate_counts == {"empty": 0, "valid": 3, "one price": 1, "tiny": 0}
    assert "'Intercept', 'x' collinear" in fits.reasons["one price"]
    assert "too few rows" in fits.reasons["tiny"]
    assert "no complete row" in fits.reasons["empty"]
    group_fit = QuantReg.from_formula("y ~ z", stores.query("store == 'one price'")).fit(0.37)
    table = fits.summary_frame(se="nid")
    expected = group_fit.infer("nid").summary_frame().loc["z"]
    assert_allclose(table.loc[("one price", "z"), expected.index].astype(float), expected)
    assert "collinear" in table.loc[("one price", "x"), "note"]
    new_data = pd.DataFrame(
        {"store": ["one price", "one price", "empty", None], "x": [2.5, 3, 1, 1], "z": 1}
    )
    with pytest.warns(errors.PredictionWarning, match="2 of 4 rows"):
        assert_allclose(fits.predict(new_data), [group_fit.params.sum(), np.nan, np.nan, np.nan])
    fits_with_drop = QuantReg.from_formula("y ~ x + z", stores, by="store", collinear="drop").fit(
        0.37
    )
    assert_allclose(fits_with_drop.params.loc["one price"].dropna(), group_fit.params)
    assert "3 groups lack" in fits.summary().as_text()


def test_array_interface_takes_group_keys_from_the_by_argument(mixed_dtype_frame):
    data = mixed_dtype_frame
    X = data[["x", "z"]].assign(const=1).to_numpy()
    fits = QuantReg(data.y, X, by=data.k).fit()
    assert_allclose(fits.predict(X, by=data.k.to_numpy()), fits.fittedvalues)
    assert_allclose(fits.score(X, data.y, by=data.k)["loss"] * len(data), fits.objective.sum())
    with pytest.raises(errors.InputError, match="level 9, which the fit did not see"):
        fits.predict(X[:1], by=[9])
    with pytest.raises(KeyError, match="No group has the key 9"):
        fits[9]
