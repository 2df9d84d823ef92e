"""Data, syntax and calls that come from Stata, R and other Python libraries."""

import inspect
import io
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracles import solve_full_lp
from statsmodels.imputation import mice

import qrci
from qrci import QuantReg, errors, qmet


def fit_formula(formula, data, **options):
    return QuantReg.from_formula(formula, data, **options).fit()


def round_trip_stata(data, value_labels=None, **read_options):
    buffer = io.BytesIO()
    data.to_stata(buffer, write_index=False, value_labels=value_labels)
    buffer.seek(0)
    return pd.read_stata(buffer, **read_options)


@pytest.mark.parametrize("value_count", [20, 150])
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + age", {}),
        ("age ~ x", {}),
        ("y ~ np.log(age)", {}),
        ("y ~ I(age > 30)", {}),
        ("y ~ x", {"weights": "age"}),
        ("y ~ x", {"time": "age"}),
    ],
)
def test_error_names_a_labelled_code_among_numbers(
    mixed_dtype_frame, value_count, formula, options
):
    age = (18 + mixed_dtype_frame.index.to_series() % value_count).mask(
        mixed_dtype_frame.index < 5, 999
    )
    data = round_trip_stata(mixed_dtype_frame.assign(age=age), {"age": {999: "Refused"}})
    with pytest.raises(errors.InputError, match="the label 'Refused'") as exc_info:
        fit_formula(formula, data, **options)
    code = re.search(r"use (pd.to_numeric.*?\))\. ", str(exc_info.value))[1]
    converted = data.assign(age=eval(code, {"pd": pd, "column": data.age}))
    expected = fit_formula(formula, mixed_dtype_frame.assign(age=age)[5:], **options)
    assert_allclose(fit_formula(formula, converted, **options).params, expected.params)


def test_fully_labelled_codes_and_explicit_factors_give_dummies(mixed_dtype_frame):
    data = round_trip_stata(
        mixed_dtype_frame.assign(j=mixed_dtype_frame.k),
        {"k": dict(enumerate("_abcde")), "j": {5: "Refused"}},
    )
    for formula in ("y ~ k", "y ~ C(j)"):
        assert_allclose(
            fit_formula(formula, data).objective,
            fit_formula("y ~ C(k)", mixed_dtype_frame).objective,
        )


def test_stata_missing_value_objects_are_missing(mixed_dtype_frame):
    incomplete = mixed_dtype_frame.assign(
        **{
            name: mixed_dtype_frame[name].mask(mixed_dtype_frame.index % 20 == j)
            for j, name in enumerate("yxk")
        }
    )
    data = round_trip_stata(incomplete, convert_missing=True)
    original = data.copy()
    for formula, options in [
        ("y ~ log(x) + C(k)", {}),
        ("y ~ x | k", {}),
        ("y ~ z", {"weights": "x", "groups": "k"}),
        ("y ~ x", {"time": "k"}),
    ]:
        result, expected = (fit_formula(formula, table, **options) for table in (data, incomplete))
        assert result.nobs == expected.nobs == 170
        assert_allclose(result.predict(data), expected.predict(incomplete))
    assert QuantReg(data.y, data[["x", "z"]].to_numpy()).fit().nobs == 180
    assert data.equals(original)


@pytest.mark.parametrize("value", [2.0**1023, -1e160])
@pytest.mark.parametrize(
    ("formula", "options"),
    [("y ~ x", {}), ("x ~ z", {}), ("y ~ x | k", {}), ("y ~ x", {"by": "k"})],
)
def test_value_whose_square_overflows_raises_input_error(
    mixed_dtype_frame, value, formula, options
):
    with pytest.raises(errors.InputError, match="'x' contains a value of magnitude"):
        fit_formula(
            formula,
            mixed_dtype_frame.assign(
                x=mixed_dtype_frame.x.mask(mixed_dtype_frame.index < 5, value)
            ),
            **options,
        )


def test_weight_whose_square_overflows_raises_input_error(mixed_dtype_frame):
    with pytest.raises(errors.InputError, match="'weights' contains a value of magnitude"):
        fit_formula(
            "y ~ x",
            mixed_dtype_frame,
            weights=mixed_dtype_frame.x.mask(mixed_dtype_frame.index < 5, 2.0**1023),
        )


def test_transformed_response_is_read_only_from_its_variables(mixed_dtype_frame, tmp_path):
    data = mixed_dtype_frame.assign(raw=np.exp(mixed_dtype_frame.y))
    model = QuantReg.from_formula("np.log(raw) ~ x", data)
    path, new = model.fit([0.25, 0.75]), data[["x"]]
    path.save(tmp_path / "fit.json")
    for function in (
        lambda: path.centile(new, y=data.raw),
        lambda: path.score(new, data.raw),
        lambda: path.prediction_interval(calibration=(new, data.raw)),
        lambda: model.fit_regularized(alpha=0.1).score(new, data.raw),
        lambda: fit_formula("np.log(raw) ~ x", data, by="k").score(data, data.raw),
        lambda: qrci.load(tmp_path / "fit.json").score(new, data.raw),
    ):
        with pytest.raises(errors.InputError, match=r"y is ambiguous.*as a column"):
            function()
    untransformed = QuantReg.from_formula("y ~ x", mixed_dtype_frame).fit([0.25, 0.75])
    assert_allclose(path.score(data), untransformed.score(new, mixed_dtype_frame.y))


def test_calibration_accepts_separate_absorbed_levels(mixed_dtype_frame):
    train, held_out, new = (
        mixed_dtype_frame[:100],
        mixed_dtype_frame[100:150],
        mixed_dtype_frame[150:],
    )
    X_held_out, X_new = held_out[["x"]].to_numpy(), new[["x"]].to_numpy()
    expected = fit_formula("y ~ x | k", train)
    result = QuantReg(train.y, train[["x"]].to_numpy(), absorb=train.k.to_numpy()).fit()
    calibration = (X_held_out, held_out.y)
    for rows, arguments in [
        (new, {"new": X_new, "absorb": new.k, "calibration": (*calibration, None, held_out.k)}),
        (held_out, {"new": X_held_out, "absorb": held_out.k, "calibration": calibration}),
        (None, {"absorb": held_out.k, "calibration": calibration}),
    ]:
        assert_allclose(
            result.prediction_interval(alpha=0.2, **arguments),
            expected.prediction_interval(rows, 0.2, calibration=held_out),
        )
    with pytest.raises(errors.InputError, match=r"calibration=\(X, y, None, levels\)"):
        result.prediction_interval(X_new, 0.2, absorb=new.k, calibration=calibration)


def test_term_names_ignore_whitespace(mixed_dtype_frame):
    model = QuantReg.from_formula("y ~ x + I(x**2) + poly(z,2) + I(x**2):z", mixed_dtype_frame)
    result = model.fit(constraints="I(x**2) = 1, poly(z,2)[1]=0, I(x**2):z = 0", se="nid")
    expected = solve_full_lp(
        mixed_dtype_frame.y - mixed_dtype_frame.x**2,
        np.column_stack([np.ones(200), mixed_dtype_frame.x, mixed_dtype_frame.z]),
        0.5,
    )[0]
    assert_allclose(result.objective, expected)
    result = model.fit()
    assert_allclose(result.t_test("I(x**2) = 1").pvalue, result.t_test("I(x ** 2) = 1").pvalue)
    assert "Square" in str(result.summary(labels={"I(x**2)": "Square"}))


def test_list_of_records_is_accepted_as_a_table(mixed_dtype_frame):
    result = fit_formula("y ~ x + g | k", mixed_dtype_frame.to_dict("records"))
    expected = fit_formula("y ~ x + g | k", mixed_dtype_frame).fittedvalues[:2]
    assert_allclose(result.predict(mixed_dtype_frame[:2].to_dict("records")), expected)
    assert_allclose(
        result.predict([dict(mixed_dtype_frame.iloc[0]), {"x": 1}]), [expected[0], np.nan]
    )
    array_fit = QuantReg(mixed_dtype_frame.y, mixed_dtype_frame[["x", "z"]]).fit()
    assert_allclose(array_fit.predict([{"z": 0, "x": 1}]), array_fit.params["x"])


def test_labels_apply_to_absorbed_factors_and_keys(mixed_dtype_frame):
    header = fit_formula("y ~ x | k", mixed_dtype_frame).summary(labels={"k": "Region"}).facts
    assert header["Absorbed Region"] == "5 levels"
    assert (
        fit_formula("y ~ x", mixed_dtype_frame, by="k")
        .summary(labels={"k": "Region"})
        .facts["Groups by Region"]
        == "5"
    )


def test_lasso_result_does_not_depend_on_n_jobs(mixed_dtype_frame):
    model = QuantReg.from_formula("y ~ x + z + g", mixed_dtype_frame)
    assert model.fit_regularized(n_jobs=2).criterion.equals(model.fit_regularized().criterion)
    with pytest.raises(errors.InputError, match="n_jobs must be"):
        model.fit_regularized(n_jobs=0)


def test_statsmodels_mice_pools_by_rubins_rules(mixed_dtype_frame):
    data = mixed_dtype_frame[["y", "x", "z"]].assign(
        x=mixed_dtype_frame.x.mask(mixed_dtype_frame.k == 1)
    )
    imputer = mice.MICE("y ~ x + z", QuantReg, mice.MICEData(data, rng=0), n_skip=1)
    pooled = imputer.fit(1, 3)
    estimates = np.array([result.params for result in imputer.results_list])
    within = np.mean([result.bse**2 for result in imputer.results_list], axis=0)
    between = (1 + 1 / len(estimates)) * estimates.var(axis=0, ddof=1)
    assert_allclose(pooled.params, estimates.mean(axis=0))
    assert_allclose(pooled.bse**2, within + between)
    with pytest.raises(errors.InputError, match="each of the 2 columns"):
        QuantReg.from_formula("y ~ x", mixed_dtype_frame).fit(start_params=[1, 2, 3])


@pytest.mark.parametrize(
    ("formula", "advice"),
    [
        ("y ~ s(x)", "write ns(x, df=4)"),
        ("y ~ qss(x, lambda=1)", "write ns(x, df=4)"),
        ("Surv(y, a) ~ x", "CensoredQuantReg"),
        ("y ~ x + (x | g)", "pass groups='g'"),
        ("y ~ x + (1 + x | g)", "write + C(g):x"),
        ("y ~ x + (x || g)", "no random effects"),
        ("y ~ x + i.k", "write C(k)"),
        ("y ~ ib3.k", "write C(k, Treatment(3))"),
        ("y ~ i.k##c.x", "write a*b"),
        ("y ~ L.y", "groupby('unit')['y'].shift()"),
        ("y ~ L2.x", "groupby('unit')['x'].shift()"),
        ("y ~ lag(y)", "groupby('unit')['y'].shift()"),
        ("y ~ y.shift()", "groupby('unit')['y'].shift()"),
        ("y ~ k + [x ~ z]", "no instrumental-variable estimator"),
        ("y ~ 1 | k | x ~ z", "no instrumental-variable estimator"),
        ("y ~ x + EntityEffects", "| unit + period"),
    ],
)
def test_foreign_formula_syntax_names_the_replacement(mixed_dtype_frame, formula, advice):
    i = 3  # noqa: F841 - a loop variable in the caller's scope must not hide the advice
    with pytest.raises(errors.InputError, match=re.escape(advice)):
        QuantReg.from_formula(formula, mixed_dtype_frame)


@pytest.mark.parametrize(("keyword", "advice"), [("cluster", "groups="), ("vcov", "se=")])
def test_foreign_keyword_names_the_replacement(mixed_dtype_frame, keyword, advice):
    model = QuantReg.from_formula("y ~ x", mixed_dtype_frame)
    for function in (
        lambda **options: QuantReg(mixed_dtype_frame.y, mixed_dtype_frame.x, **options),
        lambda **options: QuantReg.from_formula("y ~ x", mixed_dtype_frame, **options),
        model.fit,
        model.fit().summary,
    ):
        with pytest.raises(TypeError, match=advice):
            function(**{keyword: "k"})
    assert "groups" in inspect.signature(QuantReg.from_formula).parameters


def test_file_path_as_data_suggests_a_reader(mixed_dtype_frame, tmp_path):
    with pytest.raises(errors.InputError, match="open_bed"):
        qmet.marginal_test(mixed_dtype_frame.y, "genotypes.bed")
    with pytest.raises(errors.InputError, match="read_stata"):
        QuantReg.from_formula("y ~ x", tmp_path / "survey.dta")
