"""The syntax for absorbed factors and two-way clusters, and prediction with absorbed effects."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from oracles import make_balanced_panel, make_dummies, solve_full_lp
from scipy import sparse

from qrci import QuantReg, errors, simulation


@pytest.fixture
def panel_data():
    data = make_balanced_panel(120, 5).sample(frac=0.9, random_state=0)
    names = [f"p{unit:03}" for unit in data.unit]
    return data.assign(state=data.unit // 30, name=names, kind=data.z > 0)


def fit_formula(formula, data, tau=0.3, **options):
    return QuantReg.from_formula(formula, data, **options).fit(tau)


def compute_min_loss(data, columns, *factors):
    X = np.hstack([data[columns].to_numpy(float), make_dummies(*factors)])
    return solve_full_lp(data.y.to_numpy(), X, 0.3)[0]


def test_every_absorb_syntax_matches_the_fit_with_dummies(panel_data):
    X, factors, unit = (
        panel_data[["x", "z"]],
        panel_data[["unit", "period"]],
        panel_data.unit.to_numpy(),
    )
    indexed = panel_data.set_index(["unit", "period"])
    results = [
        fit_formula("y ~ x + z | unit + period", panel_data),
        fit_formula("y ~ 0 + x + z | C(period) + factor(name)", panel_data),
        fit_formula("y ~ x + z | Q('a|b') + period", panel_data.rename(columns={"unit": "a|b"})),
        fit_formula("y ~ x + z | unit + period + state", panel_data),
        QuantReg.from_formula("y ~ x + z | unit + period", panel_data.drop(columns="unit")).fit(
            0.3
        ),
        fit_formula("y ~ x + z | unit + period", indexed),
        fit_formula("y ~ x + z | name + period", pl.from_pandas(panel_data)),
        fit_formula(
            "y ~ x + z | name + period", panel_data.astype({"name": "category", "period": "Int8"})
        ),
        fit_formula(
            "y ~ x + z | name + period", panel_data.astype({"name": object, "period": np.float16})
        ),
        fit_formula("y ~ x + z | name + period", panel_data.to_dict("list")),
        fit_formula("y ~ x + z", panel_data, absorb=["unit", panel_data.period]),
        fit_formula("y ~ x + z + C(period) | unit", panel_data),
        fit_formula("y ~ x + z + C(unit) + C(period)", panel_data),
        fit_formula("y ~ x + z + name | period", panel_data),
        fit_formula("y ~ x + z + C(unit) | unit + period", panel_data),
        fit_formula("y ~ x + z | period", panel_data, absorb="unit"),
        fit_formula("y ~ x + z", panel_data, absorb=["unit", "period"]),
        fit_formula("y ~ x + z", panel_data, absorb=factors),
        QuantReg(panel_data.y, X, absorb=factors).fit(0.3),
        QuantReg(panel_data.y, X.assign(const=1), absorb=[unit, panel_data.period]).fit(0.3),
        QuantReg(panel_data.y, sparse.csr_array(X), absorb=factors.to_numpy()).fit(0.3),
        QuantReg(indexed.y, indexed[["x", "z"]], absorb=indexed.index).fit(0.3),
    ]
    expected = compute_min_loss(panel_data, ["x", "z"], panel_data.unit, panel_data.period)
    assert_allclose([result.objective for result in results], expected, rtol=1e-10)
    assert {result.df_resid for result in results} == {len(panel_data) - 2 - 120 - 4}
    assert max(len(result.params) for result in results) == 6


def test_interaction_has_one_level_per_cell(panel_data):
    for result in (
        fit_formula("y ~ x | state:period", panel_data),
        fit_formula("y ~ x", panel_data, absorb="state:period"),
    ):
        assert_allclose(
            result.objective,
            compute_min_loss(panel_data, ["x"], 10 * panel_data.state + panel_data.period),
        )
        cell_effects = result.fixed_effects["state:period"].loc[
            list(zip(panel_data.state, panel_data.period, strict=True))
        ]
        assert_allclose(
            result.predict(panel_data), result.params.x * panel_data.x + cell_effects.to_numpy()
        )


@pytest.mark.parametrize("terms", ["x + C(state)", "x + C(unit, Treatment)", "C(unit)"])
def test_small_or_explicitly_coded_factor_is_not_absorbed(panel_data, terms):
    result = fit_formula(f"y ~ {terms}", panel_data)
    assert result.fixed_effects == {}
    assert "Intercept" in result.params


def test_labelled_effects_sum_to_the_fitted_values(panel_data):
    path = fit_formula("y ~ x + kind | period + name", panel_data, tau=[0.3, 0.6])
    effects = path.fixed_effects
    assert list(effects["name"].index) == sorted(set(panel_data.name))
    assert (effects["period"].loc[0] == 0).all()
    expected_fit = (
        effects["name"].loc[panel_data.name].to_numpy()
        + effects["period"].loc[panel_data.period].to_numpy()
    )
    expected_fit += panel_data[["kind", "x"]].to_numpy(float) @ path.params.to_numpy()
    assert_allclose(path.fittedvalues, expected_fit)
    assert_allclose(path.resid, panel_data[["y"]].to_numpy() - expected_fit, atol=1e-12)
    assert_allclose(
        pickle.loads(pickle.dumps(path))[0.6].predict(panel_data[::-1]), expected_fit[::-1, 1]
    )
    assert len(path.crossing()) == (np.diff(expected_fit) < -1e-9).sum()


def test_frequency_weights_match_repeated_complete_rows(panel_data):
    panel_data["k"] = np.arange(len(panel_data)) % 3
    panel_data["name"] = panel_data.name.mask(panel_data.x < 0.2).mask(panel_data.x > 2.8, " ")
    repeated = panel_data[panel_data.x.between(0.2, 2.8)].pipe(
        lambda rows: rows.loc[rows.index.repeat(rows.k)]
    )
    result = fit_formula("y ~ x | name", panel_data, freq_weights="k")
    assert_allclose(result.objective, compute_min_loss(repeated, ["x"], repeated.name))
    header = result.summary(n_boot=40).facts
    assert header["Absorbed name"] == f"{repeated.name.nunique()} levels"
    assert header["Singletons"] == str((repeated.name.value_counts() == 1).sum()) != "0"
    with pytest.raises(errors.InputError, match="missing values in 'name'"):
        fit_formula("y ~ x | name", panel_data, missing="raise")


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x + state | unit + period", "'state' is absorbed by the effects of 'unit', so"),
        ("y ~ x + period | unit + period", "'period' is absorbed by the effects of 'period', so"),
        ("y ~ x + I(x + state) | unit", "combination of 'x', and of the effects of 'unit'"),
        ("y ~ x | z", "540 of 540 rows are singletons"),
        ("y ~ x | unit | period", "at most one"),
        ("y ~ x | 1", "name the factors"),
        ("y ~ x | log(unit)", "Make it a column first"),
        ("y ~ x | units", "no column 'units'. Did you mean 'unit'"),
        ("y ~ x | mixed_case", "near-duplicate levels"),
    ],
)
def test_invalid_absorbed_factor_raises_input_error(panel_data, formula, message):
    with pytest.raises(errors.InputError, match=message):
        fit_formula(
            formula,
            panel_data.assign(
                mixed_case=panel_data.name.mask(panel_data.x > 2, panel_data.name.str.upper())
            ),
        )


def test_changing_a_dropped_absorbed_column_predicts_nan(panel_data):
    result = fit_formula("y ~ x + state | unit", panel_data, collinear="drop")
    assert result.model.dropped == ["state"]
    assert_allclose(
        result.predict(panel_data), fit_formula("y ~ x | unit", panel_data).fittedvalues
    )
    with pytest.warns(errors.PredictionWarning, match="coefficient for 'state'"):
        assert result.predict(panel_data[:3].assign(state=9)).isna().all()


def test_predict_requires_fitted_levels(panel_data):
    result, new = fit_formula("y ~ x | unit + period", panel_data), panel_data[:3]
    with pytest.raises(errors.InputError, match="'unit' has the level 500, which the fit did not"):
        result.predict(new.assign(unit=500))
    with pytest.raises(errors.InputError, match="need a level of 'period'"):
        result.predict(new[["x", "unit"]])
    expected = result.fittedvalues[:3]
    assert_allclose(
        result.predict(new.assign(unit=new.unit * [1, np.nan, 1])), expected * [1, np.nan, 1]
    )
    assert_allclose(result.predict(new[["x"]], absorb=new[["period", "unit"]]), expected)
    array_model = QuantReg(
        panel_data.y.to_numpy(),
        panel_data.x.to_numpy(),
        absorb=panel_data[["unit", "period"]].to_numpy(),
    )
    actual = array_model.fit(0.3).predict(
        new.x.to_numpy(), absorb=new[["unit", "period"]].to_numpy()
    )
    assert_allclose(actual, expected)
    with pytest.raises(errors.InputError, match="has absorbed effects"):
        fit_formula("y ~ x", panel_data).predict(new, absorb=new.unit)


def test_new_levels_are_matched_exactly_or_rejected(panel_data):
    large_ids = panel_data.assign(unit=panel_data.unit + 2**62)
    with pytest.raises(errors.InputError, match="floats too large"):
        fit_formula("y ~ x | unit", large_ids).predict(large_ids.astype({"unit": float}))
    derived_fit = fit_formula("y ~ x", panel_data, absorb=4 - panel_data.period)
    with pytest.raises(errors.InputError, match="by absorb=, as in the fit"):
        derived_fit.predict(panel_data)
    assert_allclose(
        derived_fit.predict(panel_data, absorb=4 - panel_data.period), derived_fit.fittedvalues
    )
    boolean_fit = fit_formula("y ~ x | kind", panel_data)
    assert_allclose(boolean_fit.predict(panel_data.astype({"kind": int})), boolean_fit.fittedvalues)


def test_disconnected_levels_predict_nan(panel_data):
    panel_data["cell"] = 10 * panel_data.state + panel_data.period
    result = fit_formula("y ~ x | unit + cell", panel_data)
    new = pd.DataFrame({"x": 1.0, "unit": [0, 0, 119], "cell": [3, 13, 33]})
    with pytest.warns(errors.PredictionWarning, match="1 of 3 rows, such as 1: no chain"):
        assert list(result.predict(new).isna()) == [False, True, False]


def test_methods_that_require_the_effect_covariance_raise(panel_data):
    result = fit_formula("y ~ x + C(unit)", panel_data)
    with pytest.raises(
        errors.InferenceError, match=r"keep a factor's dummies with C\(g, Treatment"
    ):
        result.get_prediction(panel_data)
    with pytest.raises(errors.InferenceError, match="is absorbed"):
        result.wald_test("C(unit)")
    with pytest.raises(errors.InputError, match="cannot stand for the truth"):
        simulation.coverage(result, reps=2)


def test_every_two_way_cluster_syntax_gives_the_same_standard_errors(panel_data):
    group_arguments = [
        ["unit", "period"],
        ("period", panel_data.unit),
        panel_data[["unit", "period"]],
    ]
    with pytest.warns(errors.InferenceWarning, match="only 5 clusters"):
        actual = [
            fit_formula("y ~ x", panel_data, groups=groups).infer("ker").bse
            for groups in group_arguments
        ]
    assert_allclose(actual[1:], actual[:-1])
    for groups in (["unit", "period", "state"], panel_data[["unit", "period", "state"]]):
        with pytest.raises(errors.InputError, match="two for two-way"):
            fit_formula("y ~ x", panel_data, groups=groups)


def test_sparse_matrix_errors_name_the_column():
    data = make_balanced_panel(120, 5)
    X = np.column_stack([data.x, make_dummies(data.unit)])
    with pytest.raises(errors.CollinearityError, match=r"'x122' is collinear: .* 'x3', 'x4'\."):
        QuantReg(data.y, sparse.csr_array(np.column_stack([X, X[:, 2] + X[:, 3]])))
    X[7, 0] = np.nan
    assert QuantReg(data.y, sparse.csr_array(X)).fit().nobs == 599
    X[9, 4] = np.inf
    with pytest.raises(errors.InputError, match="'x5' is infinite in 1 of 599"):
        QuantReg(data.y, sparse.csr_array(X))
