"""Accepted representations of the data, and the errors for invalid data."""

import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import patsy
import polars as pl
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from oracles import make_base_frame, make_linear_data
from pandas.testing import assert_frame_equal, assert_series_equal

from qrci import QuantReg, errors

FORMULA = "wage ~ I(school**2) + bs(age, df=4) + region + C(firm % 2) + old"
DATA_CONVERTERS = {
    "nullable": lambda frame: frame.convert_dtypes(),
    "arrow": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda frame: frame.astype(object),
    "decimals": lambda frame: frame.assign(wage=frame.wage.map(Decimal)),
    "int8": lambda frame: frame.astype({"school": "int8", "firm": "uint8"}),
    "unused level": lambda frame: frame.assign(
        region=pd.Categorical(frame.region, ["east", "north", "south", "west"])
    ),
    "repeated index": lambda frame: frame.set_axis(["a", "b", "c"] * 300),
    "multi-index": lambda frame: frame.set_index(
        [frame.region.rename("r"), frame.firm.rename("f")]
    ),
    "polars": pl.from_pandas,
    "polars enum": lambda frame: pl.from_pandas(frame).cast(
        {"region": pl.Enum(["north", "south", "west"])}
    ),
    "polars categorical": lambda frame: pl.from_pandas(frame).cast({"region": pl.Categorical}),
    "dict": lambda frame: frame.to_dict("list"),
    "NaN in an unused column": lambda frame: frame.assign(unused=np.nan),
}


@pytest.mark.parametrize("converter_name", DATA_CONVERTERS)
def test_every_data_representation_matches_patsy_on_complete_rows(wages, converter_name):
    wages["old"] = wages.age > 50
    y, X = patsy.dmatrices(FORMULA, wages.dropna(), return_type="dataframe")
    expected = QuantReg(y, X, weights=wages.dropna().w).fit()
    data = DATA_CONVERTERS[converter_name](wages)
    result = QuantReg.from_formula(FORMULA, data, weights="w", groups="firm").fit()
    assert_series_equal(result.params, expected.params)
    predicted = result.predict(data).to_numpy()
    assert_array_equal(np.isnan(predicted), wages.age.isna())
    assert_allclose(predicted[wages.age.notna()], expected.fittedvalues)


@pytest.mark.parametrize("terms", ["age + school", "school + age - 1", "1", "school:age + age"])
def test_numeric_formula_design_matches_patsy(wages, terms):
    model = QuantReg.from_formula(f"wage ~ {terms}", wages.dropna())
    expected = patsy.dmatrix(terms, wages.dropna())
    assert model.exog_names == expected.design_info.column_names
    assert_array_equal(model.exog, expected)


@pytest.mark.parametrize("term", ["center(age)", "standardize(age)", "I(age > 40)"])
def test_missing_value_drops_only_its_row(wages, term):
    result = QuantReg.from_formula(f"wage ~ {term}", wages).fit()
    assert result.resid.index.equals(wages.dropna().index)
    assert "18 missing" in result.summary("nid").as_text()


def test_zero_weight_rows_are_dropped_before_transforms(wages):
    wages.loc[:99, ["w", "wage"]] = 0, np.inf
    actual, expected = (
        QuantReg.from_formula("wage ~ center(school)", data, weights="w").fit()
        for data in (wages, wages[100:])
    )
    assert_frame_equal(actual.conf_int(se="ker"), expected.conf_int(se="ker"))
    assert "100 of zero weight" in actual.summary("ker").as_text()


def test_formula_captures_and_pickles_caller_variables(wages):
    data, knot, extra = wages.rename(columns={"age": "age in years"}), 12, np.sin(np.arange(900))
    terms = "compute_hinge(school, knot) + center(Q('age in years')) + C(region, Sum) + extra"

    def compute_hinge(x, threshold):
        return np.maximum(x - threshold, 0)

    result = QuantReg.from_formula(f"wage ~ {terms}", data).fit([0.3, 0.6])
    _ = result.bse, result.infer("rnid").conf_int()
    unpickled, new = pickle.loads(pickle.dumps(result)), data.assign(extra=extra)[1:3]
    assert_frame_equal(unpickled.predict(new), result.fittedvalues.loc[1:2])
    assert unpickled.summary("rnid").as_text() == result.summary("rnid").as_text()
    assert_allclose(result.model.exog[:, 3], compute_hinge(wages.dropna().school, knot))


def test_contrasts_and_explicit_levels_are_preserved(wages):
    term = "C(region, Treatment('west'), levels=['west', 'south', 'north', 'moon'])"
    result = QuantReg.from_formula(f"wage ~ {term}", wages).fit()
    assert list(result.params.index[1:]) == [f"{term}[T.south]", f"{term}[T.north]"]
    new = pd.DataFrame({"region": pd.Categorical(["north"])})
    assert_allclose(result.predict(new), result.params.iloc[[0, 2]].sum())


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("wage ~ schol", {}, "no column 'schol'. Did you mean 'school'"),
        ("wage ~ id", {}, "no column 'id'"),
        ("wage ~ school", {"weights": "weight"}, "no column 'weight' for weights"),
        ("wage ~ school", {"weights": -np.ones(900)}, "900 are negative"),
        ("wage ~ school", {"weights": np.zeros(900)}, "every weight is zero"),
        ("wage ~ school", {"weights": np.ones(9)}, "weights has 9"),
        ("wage ~ school", {"freq_weights": "w"}, "must be integers"),
        ("wage ~ school", {"groups": np.ones(900)}, "at least 2 clusters"),
        ("wage ~ age", {"missing": "raise"}, "missing values in 'age'"),
        ("wage ~ age", {"missing": "none"}, "Unknown value of missing"),
        ("region ~ school", {}, "'region' must contain real numbers"),
        ("wage ~ day", {}, "'day' holds datetime"),
        ("wage ~ text", {}, "'text' contains numbers stored as strings"),
        ("wage ~ mixed", {}, "'mixed' contains numbers stored as strings, because of 'n/a'"),
        ("wage ~ empty", {}, "No rows remain .* missing values in 'empty'"),
        ("wage ~ np.log(school - 8)", {}, r"'np.log\(school - 8\)' is infinite"),
        ("np.sqrt(school - 9) ~ w", {}, "is undefined"),
        ("wage ~ age in years", {}, "no column 'years'"),
        ("wage ~ school age", {}, r"Q\("),
        ("wage ~ I(age^2)", {}, r"write I\(x\*\*2\)"),
        ("school", {}, "one response"),
        ("wage + age ~ school", {}, "one response"),
        ("wage ~ 0", {}, "no terms"),
        ("wage ~ I(0 * school)", {}, "zero in every row"),
        ("wage ~ wages.school", {}, "reads the table 'wages'"),
    ],
)
def test_invalid_input_raises_an_error_that_names_the_cause(wages, formula, options, message):
    wages["day"] = pd.date_range("2020", periods=900)
    wages["text"], wages["mixed"], wages["empty"] = wages.w.astype(str), [1.5, "n/a"] * 450, np.nan
    with pytest.raises(errors.InputError, match=message):
        QuantReg.from_formula(formula, wages, **options)


def test_dates_and_numeric_strings_are_levels_inside_c(wages):
    wages["day"], wages["text"] = pd.to_datetime(["2020", "2021"] * 450), ["1", "2", "3"] * 300
    assert QuantReg.from_formula("wage ~ C(day) + C(text)", wages).exog.shape == (900, 4)


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        np.ma.array,
        scipy.sparse.csr_array,
        pl.DataFrame,
        pd.DataFrame,
    ],
)
def test_every_matrix_type_is_accepted(convert):
    y, X = make_linear_data(50, 3)
    result = QuantReg(y[:, None], convert(X)).fit()
    assert_allclose(result.params, QuantReg(y, X).fit().params)
    assert_allclose(result.predict(convert(X)), result.fittedvalues)


def test_masked_and_missing_cells_drop_their_rows():
    y, X = make_linear_data(50, 3)
    masked = np.ma.masked_where(np.arange(150).reshape(50, 3) == 3, X)
    result = QuantReg(np.ma.masked_where(np.arange(50) == 0, y), masked).fit()
    assert_series_equal(result.params, QuantReg(y[2:], X[2:]).fit().params)
    assert list(result.params.index) == ["const", "x1", "x2"]


def test_new_columns_are_matched_by_name():
    y, X = make_linear_data(50, 3)
    frame = pd.DataFrame(X, columns=["one", "a b", "c"])
    result = QuantReg(y, frame).fit()
    assert_allclose(result.predict(frame.iloc[:, ::-1].assign(more="text")), result.fittedvalues)
    assert_allclose(result.predict(X[0]), result.fittedvalues[0])
    with pytest.raises(errors.InputError, match="no column 'c'"):
        result.predict(frame.iloc[:, :2])
    with pytest.raises(errors.InputError, match="2 columns; the model has 3"):
        result.predict(X[:, :2])


def test_invalid_arguments_raise_specific_errors(engel_model):
    y, X = make_linear_data(2, 3)
    with pytest.raises(errors.InputError, match="too few rows: 2, for 3"):
        QuantReg(y, X).fit()
    with pytest.raises(errors.InputError, match="real numbers"):
        QuantReg(y, X[:, 1] + 1j)
    with pytest.raises(errors.InputError, match=r"Unknown method 'nidd'\. Did you mean 'nid'"):
        engel_model.fit(se="nidd")
    with pytest.raises(errors.InputError, match=r"alpha must .* write 0\.05"):
        engel_model.fit().summary("nid", alpha=95)
    with pytest.raises(TypeError, match="not both"):
        engel_model.fit(0.5, q=0.5)
    with pytest.raises(errors.InferenceError, match="groups="):
        engel_model.fit(q=0.3).infer("cluster")


def test_mutating_inputs_or_outputs_does_not_change_the_result():
    (y, X), data = make_linear_data(100, 2), make_base_frame(100)
    results = [QuantReg(y, X).fit(), QuantReg.from_formula("y ~ center(x)", data).fit()]
    expected = [result.conf_int(se="wxy", n_boot=9) for result in results]
    y[:], X[:], data.loc[:, ["x", "y"]] = 0, 0, 0
    for result, expected_intervals in zip(results, expected, strict=True):
        params = result.params
        params[:] = 0
        assert_frame_equal(result.conf_int(se="wxy", n_boot=9), expected_intervals)


@pytest.mark.parametrize("terms", ["C(key)", "name", "C(key % 900):C(key % 899)", "C(key % 6000)"])
def test_identifier_as_a_factor_raises_size_limit_error(terms):
    key = np.arange(100_000)
    data = pd.DataFrame({"y": np.sin(key), "key": key, "name": [f"p{i}" for i in key]})
    with pytest.raises(errors.SizeLimitError, match="levels"):
        QuantReg.from_formula(f"y ~ {terms}", data)


def test_oversized_arguments_raise_size_limit_error(engel_model):
    with pytest.raises(errors.SizeLimitError, match="n_boot"):
        engel_model.fit().infer("xy", n_boot=10**9)
    with pytest.raises(errors.SizeLimitError, match="Lower n_boot"):
        engel_model.fit(np.linspace(0.2, 0.8, 130)).infer("xy", n_boot=10**6)
    with pytest.raises(errors.SizeLimitError, match="cells"):
        QuantReg(np.broadcast_to(1.0, 10**8), np.broadcast_to(1.0, (10**8, 50)))
