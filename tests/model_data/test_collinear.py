"""Columns that are linear combinations of preceding columns."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from qrci import QuantReg, errors


@pytest.mark.parametrize(
    ("terms", "dropped", "reduced_terms"),
    [
        ("x + one + z", ["one"], "x + z"),
        ("x + I(1 * a) + I(1 - a)", ["I(1 - a)"], "x + I(1 * a)"),
        ("x + z + I(x - 2e9 * z) + I(0 * x)", ["I(x - 2e9 * z)", "I(0 * x)"], "x + z"),
        ("educ + C(id) + x", ["educ"], "C(id) + x"),
    ],
)
def test_later_collinear_columns_are_reported_or_dropped(
    mixed_dtype_frame, terms, dropped, reduced_terms
):
    data = mixed_dtype_frame.assign(
        one=3.0, id=np.arange(200) % 13, educ=lambda rows: rows.id**2 % 7
    )
    with pytest.raises(errors.CollinearityError, match="collinear='drop'") as exc_info:
        QuantReg.from_formula(f"y ~ {terms}", data)
    assert str(exc_info.value).startswith(f"The column {dropped[0]!r} is")
    assert "[T." not in str(exc_info.value)
    actual = QuantReg.from_formula(f"y ~ {terms}", data, collinear="drop").fit()
    expected = QuantReg.from_formula(f"y ~ {reduced_terms}", data).fit()
    assert actual.model.dropped == dropped
    assert all(repr(name) in actual.summary().notes[0] for name in dropped)
    assert_allclose(actual.infer().summary_frame(), expected.infer().summary_frame(), rtol=1e-6)
    assert_allclose(actual.predict(data), expected.fittedvalues)
    assert_allclose(actual.wald_test("x").pvalue, expected.wald_test("x").pvalue, rtol=1e-6)


def test_empty_interaction_cell_is_dropped_and_predicts_nan(mixed_dtype_frame):
    data = mixed_dtype_frame[~((mixed_dtype_frame.g == "c") & mixed_dtype_frame.a)]
    result = QuantReg.from_formula("y ~ g * a", data, collinear="drop").fit()
    assert result.model.dropped == ["g[T.c]:a[T.True]"]
    assert result.rank_test("g:a").df[0] == 1
    cell_medians = data.groupby(["g", "a"]).y.transform(
        lambda y: y.quantile(0.5, interpolation="lower")
    )
    assert_allclose(result.predict(data), cell_medians)
    with pytest.warns(errors.PredictionWarning, match="which was dropped"):
        assert (
            result.predict(mixed_dtype_frame)
            .isna()
            .equals((mixed_dtype_frame.g == "c") & mixed_dtype_frame.a)
        )


def test_small_deviation_from_a_large_dropped_constant_predicts_nan(mixed_dtype_frame):
    result = QuantReg.from_formula(
        "y ~ x + day", mixed_dtype_frame.assign(day=20200101), collinear="drop"
    ).fit()
    with pytest.warns(errors.PredictionWarning, match="'day', which was dropped"):
        actual = result.predict({"x": 4, "day": [20200101, 20200102]})
    assert actual.isna().tolist() == [False, True]


def test_array_model_predicts_from_all_columns_after_dropping_some(mixed_dtype_frame):
    X = np.column_stack(
        [np.ones(200), mixed_dtype_frame.x, 2 * mixed_dtype_frame.x + 1, mixed_dtype_frame.z]
    )
    result = QuantReg(mixed_dtype_frame.y, X, weights=mixed_dtype_frame.x, collinear="drop").fit()
    assert list(result.params.index) == ["const", "x1", "x3"]
    assert_allclose(
        result.predict(X),
        QuantReg(mixed_dtype_frame.y, X[:, [0, 1, 3]], weights=mixed_dtype_frame.x).fit().predict(),
    )
    assert result.plot_fit("x3").axes[0].lines


def test_all_zero_design_raises_collinearity_error(mixed_dtype_frame):
    with pytest.raises(errors.CollinearityError, match="zero in every row"):
        QuantReg(mixed_dtype_frame.y, np.zeros((200, 2)), collinear="drop")


def test_unknown_collinear_policy_raises_input_error(mixed_dtype_frame):
    with pytest.raises(errors.InputError, match="Unknown value of collinear"):
        QuantReg(mixed_dtype_frame.y, mixed_dtype_frame.x, collinear="omit")
