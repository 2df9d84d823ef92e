"""Column names, row indexes and integer values are preserved for every input container."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from numpy.testing import assert_allclose

from qrci import QuantReg, errors, qmet

UNIT_TEMPLATES = ["{} kg", "{} mg/dL", "${}K", "{}\u00b0C", "USD {}", "R$ {},00", "{}:05"]
FRAME_CONVERTERS = {
    "pandas": lambda frame: frame,
    "polars": pl.from_pandas,
    "lazy": lambda frame: pl.from_pandas(frame).lazy(),
    "pyarrow": pa.Table.from_pandas,
    "batch": pa.RecordBatch.from_pandas,
    "dataset": lambda frame: frame.to_xarray(),
    "data array": lambda frame: xr.DataArray(frame),
    "data array by position": lambda frame: xr.DataArray(
        frame.values, {"v": list(frame)}, ["row", "v"]
    ),
    "records": lambda frame: frame.to_records(index=False),
    "dict": lambda frame: frame.to_dict("list"),
}
parametrize_frame_type = pytest.mark.parametrize(
    "convert", FRAME_CONVERTERS.values(), ids=FRAME_CONVERTERS
)


@parametrize_frame_type
def test_columns_are_matched_by_name_in_fitting_and_prediction(mixed_dtype_frame, convert):
    data = mixed_dtype_frame[["x", "z", "y"]].assign(one=1.0)
    expected = QuantReg(mixed_dtype_frame.y.to_numpy(), data[["one", "x", "z"]].to_numpy()).fit()
    for model in (
        QuantReg(mixed_dtype_frame.y, convert(data[["one", "x", "z"]])),
        QuantReg.from_formula("y ~ x + z", convert(data)),
    ):
        assert model.exog_names[1:] == ["x", "z"]
        assert_allclose(model.fit().predict(convert(data.iloc[:, ::-1])), expected.fittedvalues)


@parametrize_frame_type
def test_columns_are_matched_by_name_in_qmet(mixed_dtype_frame, convert):
    X, given = (
        mixed_dtype_frame[["k", "x"]].astype(float),
        pd.DataFrame({"z": mixed_dtype_frame.z, "w": mixed_dtype_frame.z**2}),
    )
    selection = qmet.forward_select(
        mixed_dtype_frame.y, convert(X), given=convert(given), n_steps=1, n_boot=9
    )
    assert selection.selected == ["x"]
    actual = selection.predict(convert(X.iloc[:, ::-1]), given=convert(given.iloc[:, ::-1]))
    assert_allclose(
        actual, QuantReg.from_formula("y ~ x + z + I(z**2)", mixed_dtype_frame).fit().fittedvalues
    )


@pytest.mark.parametrize(
    "wrap", [lambda x: {"x": x}, xr.DataArray, lambda x: x.to_frame().to_xarray()]
)
def test_index_alignment_is_checked_for_every_container(mixed_dtype_frame, wrap):
    for function in (QuantReg, qmet.marginal_test):
        with pytest.raises(errors.InputError, match="different indexes"):
            function(mixed_dtype_frame.y, wrap(mixed_dtype_frame.x.sort_values()))
    assert QuantReg(mixed_dtype_frame.y, mixed_dtype_frame.x).fit().predict(
        wrap(mixed_dtype_frame.x[5:7])
    ).index.tolist() == [5, 6]


def test_misaligned_dict_columns_raise_input_error(mixed_dtype_frame):
    data = {
        "y": mixed_dtype_frame.y,
        "x": mixed_dtype_frame.x.sort_values(),
        "z": mixed_dtype_frame.z,
    }
    result = QuantReg.from_formula("y ~ x + z", mixed_dtype_frame).fit()
    for function in (
        lambda: QuantReg.from_formula("y ~ x", data),
        lambda: QuantReg(mixed_dtype_frame.y.to_numpy(), data),
        lambda: result.predict(data),
    ):
        with pytest.raises(errors.InputError, match="different indexes"):
            function()


def test_unused_xarray_dimensions_do_not_change_the_row_count(mixed_dtype_frame):
    data = mixed_dtype_frame.to_xarray().assign(bounds=("side", [0, 1]))
    result = QuantReg.from_formula("y ~ x + index", data).fit()
    assert result.nobs == len(result.predict(data)) == 200


def test_arrow_dictionary_order_sets_the_reference_level(mixed_dtype_frame):
    data = pa.Table.from_pandas(
        mixed_dtype_frame.assign(g=pd.Categorical(mixed_dtype_frame.g, list("cba"), ordered=True))
    )
    assert QuantReg.from_formula("y ~ g", data).exog_names[1:] == ["g[T.b]", "g[T.a]"]


def test_qmet_predict_matches_a_series_by_name(mixed_dtype_frame):
    selection = qmet.forward_select(
        mixed_dtype_frame.y,
        mixed_dtype_frame[["x", "k"]],
        given=mixed_dtype_frame.z,
        n_steps=2,
        n_boot=9,
    )
    with pytest.raises(errors.InputError, match="no column 'z'"):
        selection.predict(mixed_dtype_frame, given=mixed_dtype_frame.x)
    expected = selection.predict(mixed_dtype_frame, given=mixed_dtype_frame.z)[3]
    for row in (mixed_dtype_frame.loc[3], mixed_dtype_frame[["x", "k"]].to_numpy()[3]):
        assert_allclose(selection.predict(row, given=[mixed_dtype_frame.z[3]]), expected)


LARGE_IDS = [None, *(2**53 + np.arange(1, 200) % 40).tolist()]


@pytest.mark.parametrize(
    "ids",
    [
        pl.Series(LARGE_IDS),
        pa.array(LARGE_IDS),
        pa.chunked_array([LARGE_IDS]),
        pd.array(LARGE_IDS),
        LARGE_IDS,
    ],
    ids=lambda ids: type(ids).__name__,
)
def test_large_identifiers_with_a_null_remain_distinct(mixed_dtype_frame, ids):
    assert (
        QuantReg(mixed_dtype_frame.y, mixed_dtype_frame.x, groups=ids)
        .fit()
        .summary()
        .facts["Clusters"]
        == "40"
    )
    assert QuantReg.from_formula("y ~ C(id)", {"y": mixed_dtype_frame.y, "id": ids}).exog.shape == (
        199,
        40,
    )


def test_large_identifiers_in_a_polars_frame_remain_distinct(mixed_dtype_frame):
    data = pl.from_pandas(mixed_dtype_frame).with_columns(
        id=pl.Series(LARGE_IDS, dtype=pl.UInt64) + 2**63
    )
    assert QuantReg.from_formula("y ~ C(id)", data, groups="id").exog.shape == (199, 40)


def test_large_float_identifiers_raise_input_error(mixed_dtype_frame):
    with pytest.raises(errors.InputError, match="floats too large"):
        QuantReg(mixed_dtype_frame.y, mixed_dtype_frame.x, groups=pd.Series(LARGE_IDS, dtype=float))


def test_index_levels_are_usable_as_variables_and_groups(mixed_dtype_frame):
    mixed_dtype_frame["firm"] = np.arange(200) % 40
    actual, expected = (
        QuantReg.from_formula("y ~ x + g", data, groups="firm").fit()
        for data in (mixed_dtype_frame.set_index(["firm", "g"]), mixed_dtype_frame)
    )
    assert_allclose(actual.bse, expected.bse)
    assert_allclose(actual.predict(mixed_dtype_frame.set_index("g")), expected.fittedvalues)


@pytest.mark.parametrize("dtype", [object, "string", "category", "string[pyarrow]"])
def test_blank_strings_are_missing_values(mixed_dtype_frame, dtype):
    mixed_dtype_frame["firm"] = [f"f{i % 40}" for i in range(200)]
    (
        mixed_dtype_frame.loc[:4, "g"],
        mixed_dtype_frame.loc[5:6, "g"],
        mixed_dtype_frame.loc[7, "firm"],
    ) = "", "  ", ""
    data = mixed_dtype_frame.astype({"g": dtype, "firm": dtype})
    actual, expected = (
        QuantReg.from_formula("y ~ g", table, groups="firm").fit()
        for table in (data, mixed_dtype_frame[8:])
    )
    assert actual.bse.equals(expected.bse)
    assert actual.predict(data).isna().sum() == 7


@pytest.mark.parametrize(
    "strings",
    [
        ["1", "2", "3", "."],
        ["$11,000", "$9,500"],
        ["11%", "9.5%"],
        ["11 000", "9 500"],
        ["11\u00a0000", "9\u00a0500"],
        ["1,5", "2,25"],
        ["\u22121.5", "(2.5)", "3"],
        ["12,5 \u20ac", "7 \u20ac"],
        *([template.format(i) for i in range(20)] for template in UNIT_TEMPLATES),
        ["2020-01-31", "2020-02-29"],
        ["2020-01-31T10:00:00Z", "2020-02-29T10:00:00Z"],
        ["31/01/2020", "29/02/2020"],
        ["31jan2020", "29feb2020"],
        ["N/A", "north", "south"],
    ],
    ids=lambda strings: strings[0],
)
def test_non_label_strings_are_quoted_in_an_error_unless_inside_c(mixed_dtype_frame, strings):
    mixed_dtype_frame["t"] = np.resize(strings, 200)
    for formula in ("y ~ t", "t ~ x"):
        with pytest.raises(errors.InputError) as exc_info:
            QuantReg.from_formula(formula, mixed_dtype_frame)
        assert any(repr(string) in str(exc_info.value) for string in strings)
    assert QuantReg.from_formula("y ~ C(t)", mixed_dtype_frame).exog.shape[1] == len(strings)


@pytest.mark.parametrize(
    "strings",
    [
        ["<18", "18-24", ">65"],
        ["5 mg", "10 mg"],
        ["1st", "2nd"],
        ["+", "-"],
        ["None", "BA", "12"],
        [f"F{i}" for i in range(20)],
    ],
)
def test_labels_with_digits_are_factor_levels(mixed_dtype_frame, strings):
    model = QuantReg.from_formula("y ~ t", mixed_dtype_frame.assign(t=np.resize(strings, 200)))
    assert model.exog.shape[1] == len(strings)


def test_qmet_accepts_a_list_of_values_and_multiindex_columns(mixed_dtype_frame):
    X = pd.DataFrame(mixed_dtype_frame[["z", "x", "k"]].to_numpy(float))
    list_fit, array_fit = (
        qmet.marginal_fit(mixed_dtype_frame.y, X, given=given)
        for given in ((1 * mixed_dtype_frame.b).tolist(), 1 * mixed_dtype_frame.b)
    )
    assert list_fit.equals(array_fit)
    X.columns = pd.MultiIndex.from_tuples([("chr1", "z"), ("chr1", "x"), ("chr2", "k")])
    test = qmet.marginal_test(mixed_dtype_frame.y, X, given=("chr1", "z"))
    assert (test.selected, len(test.table)) == (("chr1", "x"), 2)
    assert "('chr1', 'x')" in str(test)
    selection = qmet.forward_select(mixed_dtype_frame.y, X, n_steps=2, conditional=True, n_boot=9)
    assert selection.selected == [("chr1", "x"), ("chr1", "z")]
    expected = QuantReg.from_formula("y ~ x + z", mixed_dtype_frame).fit().fittedvalues
    assert_allclose(selection.predict(X.iloc[:, ::-1]), expected)
    assert qmet.marginal_fit(mixed_dtype_frame.y, X).index.tolist() == X.columns.tolist()


def test_pickled_model_omits_unused_columns(mixed_dtype_frame):
    assert b"private" not in pickle.dumps(
        QuantReg.from_formula("y ~ x", mixed_dtype_frame.assign(note="private"))
    )
