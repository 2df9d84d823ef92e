import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import make_linear_data
from sklearn import config_context, linear_model
from sklearn.compose import make_column_transformer
from sklearn.model_selection import GroupKFold, KFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from qrci import QuantReg, errors
from qrci.sklearn import QuantileRegressor, QuantileRegressorCV


@parametrize_with_checks(
    [QuantileRegressor(), QuantileRegressor(alpha=0.01), QuantileRegressorCV(alphas=[0.1, 0.01])]
)
def test_estimator_checks(estimator, check):
    check(estimator)


def test_unpenalized_fit_matches_scikit_learn():
    (y, X), weights = make_linear_data(200, 4), np.linspace(0.1, 3, 200)
    estimator = QuantileRegressor(quantile=0.8).fit(X[:, 1:], y, weights)
    reference = linear_model.QuantileRegressor(quantile=0.8, alpha=0).fit(X[:, 1:], y, weights)
    assert_allclose(
        [estimator.intercept_, *estimator.coef_], [reference.intercept_, *reference.coef_]
    )


def test_pipeline_with_collinear_dummies_matches_the_formula_fit(wages):
    columns = make_column_transformer((OneHotEncoder(), ["region"]), (StandardScaler(), ["w"]))
    pipeline = make_pipeline(columns, QuantileRegressor(quantile=0.37)).fit(wages, wages.wage)
    expected = QuantReg.from_formula("wage ~ region + w", wages).fit(0.37).fittedvalues
    assert_allclose(pipeline.predict(wages), expected)


def test_scalar_sample_weight_matches_the_unweighted_fit():
    y, X = make_linear_data(51, 3)
    actual, expected = (QuantileRegressor().fit(X[:, 1:], y, w).coef_ for w in (2.0, None))
    assert_allclose(actual, expected)


@pytest.mark.parametrize(
    ("create_splitter", "key"),
    [
        (lambda: GroupKFold(3), "groups"),
        (lambda: GroupKFold(3).set_split_request(groups="site"), "site"),
        (lambda: 3, "groups"),
    ],
)
def test_pipeline_routes_groups_and_weights(create_splitter, key):
    (y, X), groups, weights = make_linear_data(120, 4), np.arange(120) % 7, np.linspace(1, 2, 120)
    scaled = StandardScaler().fit_transform(X[:, 1:])
    splits = list(GroupKFold(3).split(X, y, groups))
    expected = QuantileRegressorCV(alphas=5, cv=splits).fit(scaled, y, weights)
    with config_context(enable_metadata_routing=True):
        regressor = QuantileRegressorCV(alphas=5, cv=create_splitter())
        pipeline = make_pipeline(
            StandardScaler().set_fit_request(sample_weight=False),
            regressor.set_fit_request(sample_weight=True),
        )
        pipeline.fit(X[:, 1:], y, sample_weight=weights, **{key: groups})
    assert_allclose(regressor.loss_path_, expected.loss_path_)


@pytest.mark.parametrize("inner", [GroupKFold(2), KFold(2)])
def test_nested_cross_validation_routes_groups(inner):
    (y, X), groups = make_linear_data(120, 4), np.arange(120) % 7
    regressor, outer = QuantileRegressorCV(alphas=5, cv=inner), GroupKFold(2)
    with config_context(enable_metadata_routing=True):
        options = {"params": {"groups": groups}, "return_estimator": True}
        fits = cross_validate(regressor, X, y, cv=outer, **options)["estimator"]
    train = next(outer.split(X, y, groups))[0]
    inner_groups = groups[train] if isinstance(inner, GroupKFold) else None
    assert_allclose(
        fits[0].loss_path_, regressor.fit(X[train], y[train], None, inner_groups).loss_path_
    )


def test_unknown_metadata_raises():
    y, X = make_linear_data(60, 3)
    for routing in (False, True):
        with (
            config_context(enable_metadata_routing=routing),
            pytest.raises(TypeError, match="site"),
        ):
            QuantileRegressorCV().fit(X, y, site=y)


def test_integer_alphas_is_the_size_of_the_grid():
    y, X = make_linear_data(120, 4)
    alphas = QuantileRegressorCV(alphas=20).fit(X[:, 1:], y).alphas_
    assert_allclose(alphas, alphas[0] * np.geomspace(1, 1e-3, 20))
    fits = [QuantileRegressor(alpha=scale * alphas[0]).fit(X[:, 1:], y) for scale in (1.01, 0.99)]
    assert [fit.coef_.any() for fit in fits] == [False, True]
    for invalid in (0, 0.5, True, "cv"):
        with pytest.raises(errors.InputError, match="alphas must be"):
            QuantileRegressorCV(alphas=invalid).fit(X, y)
