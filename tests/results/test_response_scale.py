"""Predictions on the scale of the response's variable."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from saved_models import make_frame
from scipy import special

import qrci
from qrci import AdditiveQuantReg, QuantReg, qmet
from qrci.errors import InferenceError, InputError

SHIFT = 2.5
ln = np.log


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(0), 102
    frame = pd.DataFrame({"x": rng.uniform(0, 2, n), "g": np.arange(n) % 2})
    frame["y"] = np.exp(1 + frame.x + rng.normal(0, 0.3, n))
    return frame.assign(**{"my y": frame.y})


@pytest.mark.parametrize(
    "response",
    [
        *("y", "Q('my y')", "log(y)", "np.log(y)", "ln(y)", "log(y, 3)", "log(y, base=3)"),
        *("log2(y)", "np.log10(y)", "log1p(y)", "sqrt(y)", "np.sqrt(y + 3/8)", "log(Q('my y'))"),
        *("log(y + 1)", "log(SHIFT + y)", "log(y - -1)", "I(y / 1000)", "I(100 * log(y * np.pi))"),
        *("logit(y, 0, 100)", "logit(y, high=10**2, low=-1)", "logit(y / 100)", "log(log(y + 1))"),
    ],
)
def test_group_quantiles_are_those_of_the_variable(data, response, tmp_path):
    result = QuantReg.from_formula(f"{response} ~ g", data).fit([0.25, 0.7])
    expected = [np.quantile(data.y[g::2], [0.25, 0.7], method="inverted_cdf") for g in (0, 1)]
    result.save(tmp_path / "fit.json")
    for fit in (result, qrci.load(tmp_path / "fit.json")):
        assert_allclose(fit.predict({"g": [0, 1]}, scale="response"), expected)


def test_file_in_format_1_is_inverted():
    loaded = qrci.load(Path(__file__).parents[1] / "data" / "format_1" / "path.json")
    new = make_frame(240)
    assert loaded.endog_names == "log(y + 9)"
    assert_allclose(loaded.predict(new, scale="response"), np.exp(loaded.predict(new)) - 9)


def test_dotted_column_and_scipys_logit_are_inverted(data):
    frame = data.assign(**{"share.of": data.y / 100})
    result = QuantReg.from_formula("special.logit(share.of) ~ x", frame).fit()
    assert_allclose(result.predict(scale="response"), special.expit(result.predict()))


@pytest.mark.parametrize(
    "fit_model",
    [
        lambda data: QuantReg.from_formula("log(y) ~ x | g", data).fit(),
        lambda data: QuantReg.from_formula("log(y) ~ x", data, by="g").fit([0.3, 0.7]),
        lambda data: QuantReg.from_formula("log(y) ~ x + g", data).fit_regularized(alpha=0.01),
        lambda data: AdditiveQuantReg.from_formula("log(y) ~ s(x, k=5)", data).fit(),
    ],
)
def test_every_model_transforms_predictions_and_prediction_intervals(data, fit_model):
    result = fit_model(data)
    assert_allclose(result.predict(data, scale="response"), np.exp(result.predict(data)))
    assert_allclose(result.predict(data, scale="linear"), result.predict(data))
    expected = np.exp(result.prediction_interval(data, 0.2))
    assert_allclose(result.prediction_interval(data, 0.2, scale="response"), expected)


@pytest.mark.parametrize(
    ("response", "invert"),
    [
        ("log10(y + 1)", lambda v: 10**v - 1),
        ("log1p(y)", np.expm1),
        ("sqrt(y)", np.square),
        ("logit(y, 1, 90)", lambda v: 1 + 89 / (1 + np.exp(-v))),
    ],
)
def test_intervals_are_transformed_and_se_is_by_the_delta_method(data, response, invert):
    result, new = QuantReg.from_formula(f"{response} ~ x", data).fit([0.3, 0.8], se="nid"), data[:5]
    fitted = result.get_prediction(new)
    actual = pickle.loads(pickle.dumps(result.get_prediction(new, scale="response")))
    assert_allclose(actual.effect, invert(fitted.effect))
    slopes = (invert(fitted.effect + 1e-6) - invert(fitted.effect - 1e-6)) / 2e-6
    assert_allclose(actual.se, slopes * fitted.se, rtol=1e-6)
    for simultaneous in (False, True):
        expected = invert(fitted.conf_int(simultaneous=simultaneous))
        assert_allclose(actual.conf_int(simultaneous=simultaneous), expected)
    with pytest.raises(InferenceError, match="no t statistic"):
        _ = actual.pvalue


def test_interval_with_a_random_intercept_is_transformed(data):
    frame = data.assign(subject=data.index % 10, y=data.y * np.exp(data.index % 10 / 5))
    result = AdditiveQuantReg.from_formula("log(y) ~ x + (1 | subject)", frame).fit()
    expected = np.exp(result.get_prediction(frame[:5]).conf_int())
    assert_allclose(result.get_prediction(frame[:5], scale="response").conf_int(), expected)


def test_negative_root_gives_zero_and_a_missing_value_nan(data):
    result = QuantReg.from_formula("sqrt(y) ~ x", data).fit()
    assert_array_equal(result.predict({"x": [-50, np.nan]}, scale="response"), [0, np.nan])


def test_array_models_have_no_transformation(data):
    y, X = np.log(data.y).rename("log(y)"), data[["x", "g"]]
    for result in (QuantReg(y, X).fit(), qmet.forward_select(y, X, n_steps=1, method="wald")):
        assert_array_equal(result.predict(X, scale="response"), result.predict(X))
        with pytest.raises(InputError, match=r"Unknown scale 'responses'.*Did you mean"):
            result.predict(X, scale="responses")


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        ("I(-log(y))", r"-log\(y\) is not increasing"),
        ("I(1 / y)", "1 / y is not increasing"),
        ("log(100 - y)", "100 - y is not increasing"),
        ("I(-2 * y)", r"-2 \* y is not increasing"),
        ("log(y, 0.5)", r"log\(y, 0.5\) is not increasing"),
        ("log(y / x)", "y / x does not combine one variable with a constant"),
        ("logit(y, 0, 100 + x)", "argument that is not a constant"),
        ("I(y ** 2)", r"y \*\* 2 has no known inverse"),
        ("np.sin(y)", r"np.sin\(y\) has no known inverse"),
        ("center(y)", r"center\(y\) has no known inverse"),
    ],
)
def test_other_transformations_raise(data, response, cause):
    result = QuantReg.from_formula(f"{response} ~ x", data).fit()
    for method in (result.predict, result.get_prediction, result.prediction_interval):
        with pytest.raises(InputError, match=f"cannot invert the response .*{cause}"):
            method(data, scale="response")


def test_user_function_named_log_is_not_inverted(data, tmp_path):
    def log(values):
        return np.log10(values)

    result = QuantReg.from_formula("log(y) ~ x", data).fit()
    result.save(tmp_path / "fit.json")
    for fit in (result, qrci.load(tmp_path / "fit.json", {"log": log})):
        with pytest.raises(InputError, match=r"log\(y\) calls a user-defined function"):
            fit.predict(data, scale="response")


@pytest.mark.parametrize(
    ("bounds", "message"),
    [("0, 10", "between low=0 and high=10, but 1 are at"), ("9, 0", "low < high")],
)
def test_logit_rejects_values_at_its_bounds(bounds, message):
    with pytest.raises(InputError, match=message):
        QuantReg.from_formula(f"logit(y, {bounds}) ~ 1", {"y": [1, 5, 10]})
