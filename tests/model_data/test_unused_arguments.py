"""An argument that would have no effect raises."""

import pytest

from qrci import QuantReg, errors


@pytest.mark.parametrize(
    ("model_options", "options", "message"),
    [
        ({}, {"alpha": 0.1, "cv": 5}, "cv has no effect"),
        ({}, {"alpha": "pivotal", "cv": 5}, "cv has no effect"),
        ({}, {"alpha": "bic", "rng": 1}, "rng has no effect"),
        ({}, {"unpenalized": "x", "penalty_weights": {"x": 2}}, "unpenalized names that term"),
        ({}, {"penalty_weights": {"Intercept": 2}}, "intercept is never penalised"),
        ({"groups": "k"}, {"alpha": "bic"}, "groups and time have no effect"),
        ({"time": "x"}, {"alpha": "bic"}, "groups and time have no effect"),
    ],
)
def test_unused_lasso_option_raises(mixed_dtype_frame, model_options, options, message):
    model = QuantReg.from_formula("y ~ x + z", mixed_dtype_frame, **model_options)
    with pytest.raises(errors.InputError, match=message):
        model.fit_regularized(**options)


@pytest.mark.parametrize(
    "options",
    [
        {"alpha": "pivotal", "rng": 1},
        {"alpha": 0.01, "rng": 1, "unpenalized": "x"},
        {"alpha": 0.01, "cv": 3, "rng": 1, "penalty_weights": "adaptive"},
    ],
)
def test_lasso_option_used_after_tuning_is_accepted(mixed_dtype_frame, options):
    assert (
        "z"
        in QuantReg.from_formula("y ~ x + z", mixed_dtype_frame).fit_regularized(**options).selected
    )


@pytest.mark.parametrize("options", [{"stars": True}, {"alpha": 0.1}])
def test_interval_option_without_an_unpenalized_term_raises(mixed_dtype_frame, options):
    fit = QuantReg.from_formula("y ~ x + z", mixed_dtype_frame).fit_regularized(alpha=0.01)
    with pytest.raises(errors.InferenceError, match="unpenalized="):
        fit.summary(**options)


def test_rearrange_at_one_tau_raises(mixed_dtype_frame):
    with pytest.raises(errors.InputError, match="rearrange has no effect"):
        QuantReg.from_formula("y ~ x", mixed_dtype_frame).fit().plot_fit(rearrange=True)
    with pytest.raises(errors.InputError, match="rearrange has no effect"):
        QuantReg.from_formula("y ~ x", mixed_dtype_frame, by="k").fit().predict(rearrange=True)


def test_unused_option_of_a_grouped_fit_raises(mixed_dtype_frame):
    with pytest.raises(errors.InputError, match="collinear='keep' has no effect"):
        QuantReg.from_formula("y ~ x", mixed_dtype_frame, by="k", collinear="keep").fit()
    with pytest.raises(errors.InputError, match="new is None"):
        QuantReg.from_formula("y ~ x", mixed_dtype_frame, by="k").fit().predict(
            by=mixed_dtype_frame.k
        )
