"""An estimator from outside the package, with statsmodels' least squares as its oracle."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import qrci
from qrci import Estimator, Model, ParameterEstimate, errors


class OffsetEstimator(Estimator):
    """Weighted least squares of y less the sum of the offsets, the same at every tau."""

    def fit_parameters(self, data, taus, *, weights=None, start=None):
        root = np.sqrt(data.loss_weights if weights is None else weights)
        y = data.y - data.auxiliary["offsets"].reshape(len(data.y), -1).sum(axis=1)
        coef = np.linalg.lstsq(data.X * root[:, None], y * root)[0]
        return ParameterEstimate(data.names, taus, np.tile(coef, (len(taus), 1)))


class ExponentialEstimator(OffsetEstimator):
    def predict_quantiles(self, estimate, rows):
        return np.exp(rows.X @ estimate.coef.T)


class OffsetModel(Model):
    estimator_class = OffsetEstimator
    auxiliary_names = ("offsets",)


class ExponentialModel(OffsetModel):
    estimator_class = ExponentialEstimator


def test_weighted_clustered_bootstrap_matches_statsmodels(wages):
    data = wages.assign(shock=np.sin(wages.firm) * wages.school / 30)
    data["wage"] += data.shock
    options = {"offsets": ["age", "w"], "weights": "w", "groups": "firm"}
    result = OffsetModel.from_formula("I(wage + age) ~ school", data, **options).fit()
    complete = data.dropna()
    model = smf.wls("I(wage - w) ~ school", complete, weights=complete.w)
    expected = model.fit(cov_type="cluster", cov_kwds={"groups": complete.firm})
    assert result.nobs == len(complete)
    assert_allclose(result.params, expected.params)
    # 999 draws estimate a standard error to about 2%, and 60 clusters bias it by about as much.
    assert_allclose(result.bse, expected.bse, 0.08)


def test_grouped_fit_subsets_the_auxiliary_columns(wages):
    fits = OffsetModel.from_formula("wage ~ school", wages, offsets="age", by="region").fit()
    for region, rows in wages.groupby("region"):
        assert_allclose(
            fits.params.loc[region], smf.ols("I(wage - age) ~ school", rows).fit().params
        )


@pytest.mark.parametrize("by", [None, "region"])
def test_nonlinear_prediction_needs_its_estimator_to_load(wages, tmp_path, by):
    result = ExponentialModel.from_formula("wage ~ school", wages, offsets="w", by=by).fit()
    result.save(path := tmp_path / "fit.json")
    with pytest.raises(errors.InputError, match=r"Pass estimator=ExponentialEstimator\(\)"):
        qrci.load(path)
    rows = wages if by is None else wages[wages.region == "west"]
    expected = np.exp(smf.ols("I(wage - w) ~ school", rows).fit().predict(rows))
    assert_allclose(qrci.load(path, estimator=ExponentialEstimator()).predict(rows), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda result: result.infer("nid"), "requires the linear quantile regression"),
        (lambda result: result.rank_test("school"), "another estimator"),
        (lambda result: result.is_unique, "not defined for ExponentialEstimator"),
        (lambda result: result.get_prediction(), "overrides predict_quantiles"),
    ],
)
def test_method_that_assumes_the_linear_program_raises(wages, call, message):
    with pytest.raises(errors.InferenceError, match=message):
        call(ExponentialModel.from_formula("wage ~ school", wages, offsets="w").fit())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, TypeError, "requires the keyword argument 'offsets'"),
        ({"offsets": "w", "offset": "w"}, TypeError, "Did you mean 'offsets'"),
        ({"offsets": np.ones(3)}, errors.InputError, "offsets"),
        ({"offsets": "region"}, errors.InputError, "'offsets' must"),
        ({"offsets": "w", "absorb": "firm"}, errors.InputError, "cannot absorb 'firm'"),
    ],
)
def test_invalid_model_argument_raises(wages, options, error, message):
    with pytest.raises(error, match=message):
        OffsetModel.from_formula("wage ~ school", wages, **options)
