"""Applying the advice in each message about a formula or data gives the correct result.

If a message contains code, the test extracts that code and runs it.
"""

import io

import numpy as np
import pandas as pd
import pytest
from advice import capture_error_message, extract_advice
from numpy.testing import assert_allclose
from oracles import make_base_frame

from qrci import QuantReg

TABLE = make_base_frame(200)


def fit_formula(formula, data, **options):
    """Fit from this module, because formulas look up `pd` and `TABLE` in the caller's scope."""
    return QuantReg.from_formula(formula, data, **options).fit()


def assert_same_fit(actual, expected):
    assert_allclose(actual.fittedvalues, expected.fittedvalues, atol=1e-9)


@pytest.mark.parametrize(
    ("terms", "invalid", "intended"),
    [
        ("x + {}", "x**2", "x * x"),
        ("x + {}", "x*x", "x * x"),
        ("x + {}", "x:x", "x * x"),
        ("x + {}", "x^2", "x * x"),
        ("x + {}", "I(x^2)", "x * x"),
        ("x + {}", "log(x)**2", "log(x) * log(x)"),
        ("k + {}", "x - z", "x - z"),
        ("({})", "a | b", "a | b"),
    ],
)
def test_arithmetic_term_advice_gives_the_intended_fit(mixed_dtype_frame, terms, invalid, intended):
    data = mixed_dtype_frame
    term = extract_advice(
        r"write (I\(.*?\))\.(?: |$)", fit_formula, f"y ~ {terms.format(invalid)}", data
    )
    assert_same_fit(
        fit_formula(f"y ~ {terms.format(term)}", data),
        fit_formula(f"y ~ {terms.format('t')}", data.assign(t=data.eval(intended))),
    )


@pytest.mark.parametrize(
    ("invalid", "pattern", "template", "intended"),
    [
        ("(a + b)^2", r"write (\(a \+ b\)\*\*2)", "{}", "a * b"),
        ("as.factor(k)", r"write (factor)", "{}(k)", "C(k)"),
        ("(1 | g)", r"write (\+ C\(g\))", "1 {}", "g"),
        ("tanh(x)", r"Write (np.tanh)", "{}(x)", "I(1 / (1 + exp(-2 * x)))"),
        ("relevel(g, 'b')", r"write (.*)\.", "{}", "g"),
        ("ordered(g)", r"write (.*)\.", "{}", "g"),
        ("interaction(a, b)", r"write (.*)\.", "{}", "C(a + 2 * b)"),
        ("x x", r"goes in (Q)", "{}('x x')", "x"),
        ("cr(x, df=4)", r'(constraints="center")', "cr(x, df=3, {})", "0 + cr(x, df=4)"),
    ],
)
def test_r_syntax_advice_gives_the_intended_fit(
    mixed_dtype_frame, invalid, pattern, template, intended
):
    data = mixed_dtype_frame
    data["x x"], data["g"] = data.x, data.g.replace("b", "level")
    corrected = template.format(extract_advice(pattern, fit_formula, f"y ~ {invalid}", data))
    assert_allclose(
        fit_formula(f"y ~ {corrected}", data).objective,
        fit_formula(f"y ~ {intended}", data).objective,
    )


def test_offset_advice_gives_the_intended_residuals(mixed_dtype_frame):
    data = mixed_dtype_frame
    result = fit_formula(
        extract_advice(r"as in (.* ~ x)", fit_formula, "y ~ x + offset(z)", data), data
    )
    assert_allclose(result.resid, data.y - (result.predict(data) + data.z), atol=1e-12)


@pytest.mark.parametrize(("invalid", "pattern"), [("cut(x, 3)", "pd.cut"), ("lag(x)", r"\.shift")])
def test_precomputed_column_advice_allows_prediction(mixed_dtype_frame, invalid, pattern):
    data = mixed_dtype_frame
    extract_advice(pattern, fit_formula, f"y ~ {invalid}", data)
    data["t"] = pd.cut(data.x, 3) if "cut" in invalid else data.x.shift()
    assert_allclose(
        fit_formula("y ~ t", data).predict(data[1:4]),
        fit_formula("y ~ t", data).fittedvalues.loc[1:3],
    )


def test_stateful_transform_advice_allows_prediction(mixed_dtype_frame):
    data = mixed_dtype_frame
    result = fit_formula("y ~ I(x - x.mean())", data)
    corrected = fit_formula(
        "y ~ " + extract_advice(r"such as (center\(x\))", result.predict, data[:3]), data
    )
    assert_allclose(corrected.params, result.params)
    assert_allclose(corrected.predict(data[:3]), result.fittedvalues[:3])


@pytest.mark.parametrize("formula", ["y ~ t", "t ~ x"])
def test_numeric_missing_code_advice_gives_the_complete_case_fit(mixed_dtype_frame, formula):
    data = mixed_dtype_frame
    clean = data.assign(t=data.z.mask(data.k == 1))
    column = data.z.astype(str).mask(data.k == 1, ".")
    code = extract_advice(
        r"use (pd.to_numeric\(.*None\)\))", fit_formula, formula, data.assign(t=column)
    )
    assert_same_fit(fit_formula(formula, data.assign(t=eval(code))), fit_formula(formula, clean))


def test_label_missing_code_advice_gives_the_complete_case_fit(mixed_dtype_frame):
    data = mixed_dtype_frame
    column = data.g.mask(data.k == 1, "N/A")
    for formula, options in [("y ~ g", {}), ("y ~ x", {"groups": "g"})]:
        for values in (column, column.astype("category")):
            code = extract_advice(
                r"with (\.mask.*\)\))\.", fit_formula, formula, data.assign(g=values), **options
            )
            corrected = data.assign(g=eval("values" + code))
            assert_same_fit(
                fit_formula(formula, corrected, **options), fit_formula(formula, data[data.k > 1])
            )


def test_advice_for_reordering_or_imputing_terms_gives_the_intended_fit(mixed_dtype_frame):
    data = mixed_dtype_frame
    term = "x.groupby(g).apply(lambda s: s - s.mean())"
    extract_advice("another order.*as a column first", fit_formula, f"y ~ {term}", data)
    column = data.x.groupby(data.g, group_keys=False).apply(lambda s: s - s.mean())
    expected = fit_formula("y ~ I(x - x.groupby(g).transform('mean'))", data)
    assert_same_fit(fit_formula("y ~ t", data.assign(t=column)), expected)
    term, shuffled = "pd.Series(x.values)", data[::-1]
    suffix = extract_advice(r"end the term with (.*)\.", fit_formula, f"y ~ {term}", shuffled)
    assert_same_fit(fit_formula(f"y ~ {term}{suffix}", shuffled), fit_formula("y ~ x", shuffled))
    incomplete = data.assign(z=data.z.mask(data.k == 1))
    extract_advice(
        "never see a missing value.*as a column", fit_formula, "y ~ z.fillna(0)", incomplete
    )
    assert fit_formula("y ~ t", incomplete.assign(t=incomplete.z.fillna(0))).nobs == 200


def test_dtype_conversion_advice_gives_the_numeric_fit(mixed_dtype_frame):
    data = mixed_dtype_frame
    clean = fit_formula("y ~ k", data)
    data["t"] = (1000 * data.k).map("{:,.1f}".format).str.translate(str.maketrans(",.", ".,"))
    extract_advice("takes thousands= and decimal=", fit_formula, "y ~ t", data)
    text = io.StringIO(data[["t"]].to_csv(index=False))
    assert_same_fit(
        fit_formula("y ~ t", data.assign(t=pd.read_csv(text, thousands=".", decimal=",").t)), clean
    )
    data["t"] = data.k.astype(str)
    convert = eval(extract_advice(r"(pd.to_numeric)", fit_formula, "y ~ t", data))
    assert_same_fit(fit_formula("y ~ t", data.assign(t=convert(data.t))), clean)
    term = extract_advice(r"write (C\(t\))", fit_formula, "y ~ t", data)
    assert_same_fit(fit_formula(f"y ~ {term}", data), fit_formula("y ~ C(k)", data))
    data["t"] = "0" + data.t + "/02/2020"
    extract_advice(
        "pd.to_datetime and their format=, and count the days", fit_formula, "y ~ t", data
    )
    days = (pd.to_datetime(data.t, format="%d/%m/%Y") - pd.Timestamp("2020")).dt.days
    assert_same_fit(fit_formula("y ~ t", data.assign(t=days)), clean)
    data["t"] = data.y.astype("category")
    code = extract_advice(r"with (\.astype\(float\))", fit_formula, "t ~ k", data)
    assert_same_fit(
        fit_formula("t ~ k", data.assign(t=eval("column" + code, {"column": data.t}))), clean
    )


@pytest.mark.parametrize(
    "spellings",
    [
        ("a", "a "),
        ("a", "A"),
        ("a", "a."),
        ("a", "\uff41"),
        (1, "1"),
        (1.0, "1"),
        ("\u00e9", "e\u0301"),
    ],
    ids=str,
)
def test_near_duplicate_level_advice_merges_or_preserves_the_levels(mixed_dtype_frame, spellings):
    def make_labelled_data(first, second):
        labels = [first, second, None, *(f"c{i}" for i in range(22))]
        return mixed_dtype_frame.assign(t=pd.Series(labels * 8, dtype=object))

    def count_clusters(data, groups="t"):
        return int(fit_formula("y ~ x", data, groups=groups).summary("nid").facts["Clusters"])

    def count_columns(data):
        return fit_formula("y ~ C(t)", data).model.exog.shape[1]

    data = make_labelled_data(*spellings)
    for count_levels in (count_columns, count_clusters):
        message = capture_error_message(count_levels, data)
        assert all(repr(spelling) in message for spelling in spellings)
        code = extract_advice(r"with (\..*)\. If not", count_levels, data)
        assert count_levels(data.assign(t=eval("data.t" + code))) == 23
    extract_advice(r"as in C\(g, levels=", fit_formula, "y ~ C(t)", data)
    levels = data.t.dropna().unique().tolist()
    assert fit_formula(f"y ~ C(t, levels={levels})", data).model.exog.shape[1] == 24
    code = extract_advice(r"pass (np.*)\.", count_clusters, data)
    assert count_clusters(data, eval(code, {"np": np, "pd": pd, "column": data.t})) == 24


def test_float_identifier_advice_recovers_the_clusters(mixed_dtype_frame):
    text = "id,y\n,0\n" + "".join(
        f"{2**53 + i % 40},{y}\n" for i, y in enumerate(mixed_dtype_frame.y)
    )
    dtype = extract_advice(
        r"dtype='(\w+)'", fit_formula, "y ~ 1", pd.read_csv(io.StringIO(text)), groups="id"
    )
    result = fit_formula("y ~ 1", pd.read_csv(io.StringIO(text), dtype={"id": dtype}), groups="id")
    assert result.summary().facts["Clusters"] == "40"


def test_index_mismatch_advice_aligns_the_rows(mixed_dtype_frame):
    data = mixed_dtype_frame
    x = data.x.sort_values()
    extract_advice(
        r"\.loc\[other.index\].*already in the same order.*\.to_numpy\(\)", QuantReg, data.y, x
    )
    assert_same_fit(QuantReg(data.y, x.loc[data.y.index]).fit(), fit_formula("y ~ 0 + x", data))
    assert_same_fit(
        QuantReg(data.y, data.x.set_axis(x.index).to_numpy()).fit(), fit_formula("y ~ 0 + x", data)
    )


def test_centering_advice_removes_numerical_collinearity(mixed_dtype_frame):
    data = mixed_dtype_frame
    data["t"] = 1e7 + data.x
    extract_advice("centre them", fit_formula, "y ~ t + I(t**2) + I(t**3)", data)
    actual = fit_formula("y ~ center(t) + I(center(t)**2) + I(center(t)**3)", data)
    assert_allclose(actual.objective, fit_formula("y ~ poly(x, 3)", data).objective)


def test_model_construction_advice_gives_a_valid_fit(mixed_dtype_frame):
    data = mixed_dtype_frame
    extract_advice("use weights=", fit_formula, "y ~ z", data, freq_weights="x")
    assert fit_formula("y ~ z", data, weights="x").nobs == 200
    extract_advice("Correct or drop those rows", fit_formula, "y ~ log(k - 1)", data)
    assert fit_formula("y ~ log(k - 1)", data[data.k > 1]).nobs == (data.k > 1).sum()
    extract_advice("call QuantReg.from_formula", QuantReg, "y ~ x", data)
    extract_advice("Name columns of the data", fit_formula, "y ~ TABLE.x", data)
    large_data = make_base_frame(3000)
    extract_advice("pass it as groups=", fit_formula, "y ~ x + C(i)", large_data)
    assert_allclose(
        fit_formula("y ~ x", large_data, groups="i").bse,
        fit_formula("y ~ x", large_data).bse,
        rtol=0.01,
    )
