"""A prediction depends only on its row, and not on state that changed after the fit."""

import pickle
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import zscore

from qrci import QuantReg, errors, qmet

KNOT = 3


def compute_hinge(x):
    return np.maximum(x - KNOT, 0)


@pytest.mark.parametrize(
    "term",
    [
        "I(x - x.mean())",
        "I(x / x.max())",
        "zscore(x)",
        "x.rank()",
        "pd.qcut(x, 4)",
        "pd.cut(x, 3)",
        "I(x > x.median())",
        "x.clip(upper=x.quantile(0.99))",
        "x.cumsum()",
        "x.groupby(g).transform('mean')",
        "center(x / x.std())",
        "g.astype('category').cat.codes",
        "np.arange(200)",
    ],
)
@pytest.mark.parametrize("row_count", [3, 200])
def test_term_that_depends_on_other_rows_fits_but_cannot_predict(
    mixed_dtype_frame, term, row_count
):
    result = QuantReg.from_formula(f"y ~ z + {term}", mixed_dtype_frame).fit()
    assert result.predict().notna().all()
    for fitted in (result, pickle.loads(pickle.dumps(result))):
        with pytest.raises(errors.InputError, match=r"cannot predict.*center\(x\)") as captured:
            fitted.predict(mixed_dtype_frame.head(row_count))
        assert repr(result.model.model_data.encoder.terms[-1][0]) in str(captured.value)


@pytest.mark.parametrize(
    "term",
    [
        "center(x) + standardize(z)",
        "poly(x, 3) + ns(z, 3)",
        "pd.cut(x, [0, 2, 4, 9])",
        "compute_hinge(x):g",
        "size.cat.codes",
        "I(size > 'small')",
        "day.dt.month",
        "C(day)",
        "np.squeeze(x.to_numpy())",
    ],
)
def test_rowwise_term_predicts_the_fitted_value(mixed_dtype_frame, term):
    mixed_dtype_frame["size"] = pd.cut(
        mixed_dtype_frame.x, [0, 2, 4, 9], labels=["small", "medium", "large"]
    )
    mixed_dtype_frame["day"] = pd.to_datetime("2020-01-01") + pd.to_timedelta(
        40 * mixed_dtype_frame.k, "D"
    )
    result = QuantReg.from_formula(f"y ~ {term}", mixed_dtype_frame).fit()
    for new in (
        mixed_dtype_frame[7:8],
        mixed_dtype_frame.loc[7],
        mixed_dtype_frame[7:8].to_dict("list"),
    ):
        assert_allclose(result.predict(new), result.fittedvalues[7])


def test_mutating_captured_variables_does_not_change_predictions(mixed_dtype_frame, monkeypatch):
    knots, cap = [2.0, 4.0], 9

    def apply_cap(z):
        return np.minimum(z, cap)

    formula = "y ~ compute_hinge(x) + apply_cap(z) + I(x > knots[1])"
    result = QuantReg.from_formula(formula, mixed_dtype_frame).fit()
    new = mixed_dtype_frame.head(3).assign(z=8)
    expected = result.predict(new)
    monkeypatch.setitem(globals(), "KNOT", 1)
    knots[1], cap = 1.5, 7
    assert_allclose(result.predict(new), expected)
    assert_allclose(pickle.loads(pickle.dumps(result)).predict(new), expected)


def test_mutating_an_uncopied_object_raises_in_predict(mixed_dtype_frame):
    settings = SimpleNamespace(knot=3)
    result = QuantReg.from_formula("y ~ pmax(x - settings.knot, 0)", mixed_dtype_frame).fit()
    settings.knot = 2
    for fitted in (result, pickle.loads(pickle.dumps(result))):
        with pytest.raises(errors.InputError, match="changed since the fit"):
            fitted.predict(mixed_dtype_frame.head(3))


def test_qmet_basis_is_frozen_and_must_be_rowwise(mixed_dtype_frame, monkeypatch):
    def select_with_basis(basis):
        return qmet.forward_select(
            mixed_dtype_frame.y,
            mixed_dtype_frame[["x", "z"]] + [0, 3],
            basis=basis,
            n_steps=1,
            n_boot=9,
        )

    selection = select_with_basis(lambda x: np.column_stack([x, compute_hinge(x)]))
    expected = (
        QuantReg.from_formula("y ~ x + compute_hinge(x)", mixed_dtype_frame).fit().fittedvalues[:3]
    )
    monkeypatch.setitem(globals(), "KNOT", 1)
    assert_allclose(pickle.loads(pickle.dumps(selection)).predict(mixed_dtype_frame[:3]), expected)
    assert selection.predict({"x": [np.nan, 2]}).isna().tolist() == [True, False]
    with pytest.raises(errors.InputError, match="basis cannot predict"):
        select_with_basis(zscore).predict(mixed_dtype_frame[:3])
    with pytest.raises(errors.InputError, match="basis gave NaN"):
        select_with_basis(lambda x: np.column_stack([x, np.log(x - 2)]))


@pytest.mark.parametrize("term", ["bs(x, 5)", "ns(x, 3)", "cr(x, 3, constraints='center')"])
def test_spline_extrapolation_warns_once(mixed_dtype_frame, term):
    result = QuantReg.from_formula(f"y ~ {term}", mixed_dtype_frame).fit()
    with pytest.warns(errors.PredictionWarning, match="extrapolated in 1 rows") as captured:
        actual = result.predict({"x": [mixed_dtype_frame.x[0], 5.2]})
    assert [warning.filename for warning in captured] == [__file__]
    assert_allclose(actual, [result.fittedvalues[0], 10.4], rtol=0.2)


@pytest.mark.parametrize("term", ["log(x)", "log(x):g", "pd.cut(x, [0, 3, 5])", "poly(log(x), 2)"])
def test_out_of_domain_row_predicts_nan_without_raising(mixed_dtype_frame, term):
    result = QuantReg.from_formula(f"y ~ {term}", mixed_dtype_frame).fit()
    with pytest.warns(errors.PredictionWarning, match="NaN for 1 of 3 rows, such as 1"):
        actual = result.predict(
            mixed_dtype_frame.head(3).assign(x=[mixed_dtype_frame.x[0], -1, np.nan])
        )
    assert_allclose(actual, [result.fittedvalues[0], np.nan, np.nan])


def test_unseen_ordered_category_raises_input_error(mixed_dtype_frame):
    result = QuantReg.from_formula(
        "y ~ I(g > 'a')",
        mixed_dtype_frame.assign(g=pd.Categorical(mixed_dtype_frame.g, ordered=True)),
    ).fit()
    with pytest.raises(errors.InputError, match="'g' has the level 'typo'"):
        result.predict({"g": "typo"})


def test_boolean_sum_above_the_training_range_raises_input_error(mixed_dtype_frame):
    result = QuantReg.from_formula(
        "y ~ np.add(a, b)", mixed_dtype_frame[~(mixed_dtype_frame.a & mixed_dtype_frame.b)]
    ).fit()
    with pytest.raises(errors.InputError, match="was True or False in the fit"):
        result.predict({"a": True, "b": True})


def test_empty_new_data_give_empty_predictions(mixed_dtype_frame):
    assert (
        QuantReg.from_formula("y ~ bs(x, 4) + g", mixed_dtype_frame)
        .fit()
        .predict(mixed_dtype_frame[:0])
        .empty
    )
