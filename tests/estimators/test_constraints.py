import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracles import make_growth_data
from scipy.stats import chi2, norm

from qrci import QuantReg, errors, simulation


@pytest.fixture
def model(mixed_dtype_frame):
    return QuantReg.from_formula("y ~ x + z + k", mixed_dtype_frame)


def test_string_and_matrix_constraints_are_equivalent(model):
    expected = model.fit(0.37, constraints="0 <= x <= 1.5, z + k = 2")
    R = pd.DataFrame({"k": [1], "z": [1]})
    for constraints in (["1.5 >= x", "z == 2 - k"], [([0, -1, 0, 0], -1.5), (R, [2], "=")]):
        assert_allclose(model.fit(0.37, constraints=constraints).params, expected.params)
    assert expected.params.x == 1.5
    assert expected.binding.to_dict() == {"x >= 0": False, "x <= 1.5": True, "z + k = 2": True}
    assert "Constraints that bind: 'x <= 1.5', 'z + k = 2'." in expected.summary("nid").notes


def test_constrained_term_names_may_contain_commas_and_comparisons(mixed_dtype_frame):
    model = QuantReg.from_formula("y ~ I(x >= 3) + pmax(z, 0)", mixed_dtype_frame)
    result = model.fit(constraints="I(x >= 3)[T.True] <= 1, pmax(z, 0) >= 5")
    assert result.params.tolist()[1:] == [1, 5]


@pytest.mark.parametrize("se", ["boot", "nid"])
def test_equality_constraint_matches_inference_of_the_reduced_model(mixed_dtype_frame, model, se):
    result = model.fit(0.37, constraints="x + z = 3, k = 0", se=se)
    reduced = QuantReg.from_formula("I(y - 3 * z) ~ I(x - z)", mixed_dtype_frame).fit(0.37, se=se)
    assert_allclose(result.conf_int()[:2], reduced.conf_int(), 1e-6)
    assert_allclose(result.bse.z, result.bse.x)
    assert np.isnan(result.bse.k)
    assert (result.df_resid, result.aic) == pytest.approx((reduced.df_resid, reduced.aic))
    with pytest.raises(errors.InferenceError, match="constraints that bind"):
        result.t_test("x + z = 2")


def test_binding_inequality_adds_its_shift_to_unconstrained_standard_errors(model):
    unconstrained, constrained = model.fit(se="nid"), model.fit(se="nid", constraints="x <= 1.8")
    assert np.isnan(constrained.conf_int().loc["x"]).all()
    assert_allclose(
        constrained.bse.drop("x"),
        np.hypot(unconstrained.bse, constrained.params - unconstrained.params).drop("x"),
    )
    assert_allclose(
        model.fit(constraints="x <= 9").conf_int(se="rnid"), unconstrained.conf_int(se="rnid")
    )
    for call in (lambda: constrained.infer("rnid"), lambda: constrained.lr_test("z")):
        with pytest.raises(errors.InferenceError, match="constraints"):
            call()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"constraints": "x >= 3, k >= 0, z >= 2, x + z = 4"},
            "'x >= 3', 'z >= 2', 'x . z = 4' can",
        ),
        ({"constraints": "x > 0"}, "takes >=, <= or ="),
        ({"constraints": "x"}, "has no >="),
        ({"constraints": "w >= 0"}, "Unknown term"),
        ({"constraints": (np.eye(3), 0)}, "R has the shape"),
        ({"constraints": []}, "at least one"),
        ({"noncrossing": "yes"}, "True, False or rows"),
        ({"noncrossing": True, "tau": 0.5}, "two taus"),
        ({"noncrossing": {"x": [np.nan], "z": [0], "k": [1]}}, "complete"),
    ],
)
def test_invalid_constraints_raise_input_error(model, options, message):
    with pytest.raises(errors.InputError, match=message):
        model.fit(**{"tau": [0.3, 0.6]} | options)


def test_centile_inverts_the_fitted_quantiles():
    data, taus = make_growth_data(4000), [0.9, 0.1, 0.5]
    path = QuantReg.from_formula("log(kg) ~ bs(age, df=10)", data).fit(taus)
    new_data = pd.DataFrame({"age": [2.0, 9.0, 15.0]}, index=list("abc"))
    quantiles = path.predict(new_data)
    assert_allclose(path.centile(new_data.assign(kg=np.exp(quantiles[0.9]))), 0.9)
    interpolated = path.centile(new_data.assign(kg=np.exp((quantiles[0.5] + quantiles[0.9]) / 2)))
    assert_allclose(interpolated, norm.cdf(norm.ppf(0.9) / 2))
    extrapolated = path.centile(new_data.assign(kg=np.exp(2 * quantiles[0.1] - quantiles[0.5])))
    assert_allclose(extrapolated, norm.cdf(2 * norm.ppf(0.1)))
    assert path.centile(new_data.assign(kg=[12, np.nan, 50])).isna().tolist() == [
        False,
        True,
        False,
    ]
    centiles = path.centile(make_growth_data(4000, 1).query("0.1 < age < 17"))
    bin_counts = np.histogram(centiles, 5, (0, 1))[0]
    assert_allclose(bin_counts / bin_counts.sum(), 0.2, atol=0.03)


def test_path_prediction_matches_single_tau_prediction(engel_model):
    path = engel_model.fit([0.75, 0.25])
    new_data = pd.DataFrame({"income": [500.0, 900.0]}, index=[7, 3])
    actual = path.get_prediction(new_data, se="nid").summary_frame()
    assert_allclose(actual.loc[0.25], path[0.25].get_prediction(new_data, se="nid").summary_frame())
    assert actual.index.tolist() == [(0.75, 7), (0.75, 3), (0.25, 7), (0.25, 3)]


def test_simultaneous_band_of_a_line_matches_working_hotelling():
    x, e = np.random.default_rng(0).normal(size=(2, 20_000))
    result = QuantReg.from_formula("y ~ x", {"x": x, "y": x + e}).fit(se="iid")
    prediction = result.get_prediction({"x": np.tan(np.linspace(-1.55, 1.55, 99))})
    critical_values = (
        prediction.conf_int(simultaneous=True)[1] - prediction.effect
    ) / prediction.se
    assert_allclose(critical_values, np.sqrt(chi2.ppf(0.95, 2)), 0.015)


def test_plot_fit_warns_of_crossing_unless_rearranged_or_constrained():
    model = QuantReg.from_formula("kg ~ bs(age, df=9)", make_growth_data(300))
    taus = [0.05, 0.1, 0.15]
    with pytest.warns(errors.CrossingWarning, match="curves cross"):
        model.fit(taus).plot_fit()
    figures = (
        model.fit(taus).plot_fit(rearrange=True, band="simultaneous", n_boot=49),
        model.fit(taus, noncrossing=True).plot_fit(),
    )
    for figure, band_count in zip(figures, (3, 0), strict=True):
        assert np.diff([line.get_ydata() for line in figure.axes[0].lines], axis=0).max() < 1e-9
        assert len(figure.axes[0].collections) == 1 + band_count
    with pytest.raises(TypeError, match="'se' require band"):
        model.fit().plot_fit(se="nid")


def test_ambiguous_or_unsupported_uses_of_constraints_raise(mixed_dtype_frame, model):
    data = mixed_dtype_frame
    with pytest.raises(errors.InputError, match="cannot be distinguished from numbers"):
        QuantReg(data.y, pd.DataFrame({0: data.x, 1: data.z})).fit(constraints="1 >= 0")
    R = pd.DataFrame({"x": [1, 0], "z": [0, 1]}, index=["a", "b"])
    with pytest.raises(errors.InputError, match="index"):
        model.fit(constraints=(R, pd.Series({"b": 1, "a": 2})))
    constrained = model.fit(constraints="x + z = 2")
    with pytest.raises(errors.InputError, match="ignore this fit's constraints"):
        simulation.coverage(constrained, reps=2)
    with pytest.raises(errors.InferenceError, match="constraints that bind"):
        constrained.wald_test("x = 0, z = 0")
