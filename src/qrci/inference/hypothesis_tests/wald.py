"""Joint inference on several coefficients: Wald tests and simultaneous bands.

The classical statistic inverts the restrictions' covariance as if it were known. With few draws,
few clusters or many restrictions its estimate is noisy, and the inverse magnifies the noise.

``contrasts`` has shape (m, p). Each row of ``tau_contrasts``, of shape (M, K), is one vector of
``tau_weights``, and defines the estimates ``contrasts @ (tau_weights @ coef)``.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, fdtrc, fdtri, ndtr, ndtri, stdtrit

from qrci._typing import Array
from qrci.errors import InferenceError
from qrci.inference.contrasts import BaseInference, combine_taus, triangularize_factor
from qrci.inference.degrees_of_freedom import LOW_DF_THRESHOLD

_BAND_DRAW_COUNT = 20_000
# The constants below were calibrated by simulation, over the designs of examples/size_study.py.
# The ridge on a bootstrap covariance, per unit of the ratio of restrictions to degrees of freedom.
_SHRINKAGE = 2
# The fraction by which the true variance exceeds the bootstrap's, per unit of cluster leverage.
_LEVERAGE_INFLATION = 4
# A sandwich always tests this many restrictions. Above that, they are limited per row of support.
_MAX_UNCHECKED_RESTRICTIONS, _MAX_RESTRICTIONS_PER_ROW = 4, 0.75
# The fraction of a bootstrap variance's noise that reduces a band's degrees of freedom, at the
# median. It grows toward the tails, where a low standard error coincides with non-coverage.
_BAND_NOISE_FRACTION = 0.3
# Below this, the tail of t multiplies a band's width severalfold and adds no coverage.
_MIN_BAND_DF = 2
# Not tuned: any F this small has a p-value above 0.75, so values below it affect no decision.
_MIN_LINEAR_F = 0.1


class FTest(NamedTuple):
    """An F statistic, its p-value, and its two degrees of freedom."""

    statistic: float
    pvalue: float
    df: tuple[float, float]


def build_f_test(statistic: float, df_num: float, df_denom: float) -> FTest:
    """Return ``statistic`` with its p-value from the F distribution."""
    return FTest(float(statistic), float(fdtrc(df_num, df_denom, statistic)), (df_num, df_denom))


def compute_satterthwaite_df(weights: Array) -> float:
    """Return the degrees of freedom of the chi-square that best matches a weighted sum of them.

    The weights are the eigenvalues of the matrix ``weights``.
    """
    weights = weights / weights.trace()
    return round(float(1 / (weights * weights.T).sum()), 9)


def run_wald_test(
    inference: BaseInference, contrasts: Array, tau_contrasts: Array, null: Array | float = 0
) -> FTest:
    """Test that ``contrasts @ (tau_weights @ coef) = null`` for every row of ``tau_contrasts``."""
    inference = inference.interval_inference
    factors = contrasts @ inference.factor(tau_contrasts)
    inference.require_estimable(contrasts, tau_contrasts, together=True)
    deviations = combine_taus(tau_contrasts, inference.coef) @ contrasts.T - null
    directions = inference.whiten(contrasts)
    norms = np.hypot.reduce(directions, axis=1).clip(1e-300)
    directions /= norms[:, None]
    factors /= norms[:, None]
    deviations /= norms
    if (rank := np.linalg.matrix_rank(directions, 1e-12)) < len(contrasts):
        raise InferenceError(
            f"The restrictions are singular: {len(contrasts)} rows have rank {rank}."
        )
    scale = np.abs(factors).max()
    deviations, factors = deviations / scale, factors / scale
    if not inference.draw_count:
        return _run_classical_test(inference, contrasts, tau_contrasts, deviations, factors)
    return _run_shrinkage_test(inference, directions, tau_contrasts, deviations, factors)


def describe_statistic(inference: BaseInference, row_count: int, tau_contrasts: Array) -> str:
    """Return the name of the statistic that `run_wald_test` gives for ``row_count`` rows."""
    if row_count == 1 and np.linalg.matrix_rank(tau_contrasts) == 1:
        return "t squared"
    if not inference.draw_count and inference.sample.cluster_count:
        return "Hotelling's T-squared, scaled to F"
    if not inference.draw_count:
        return "Wald chi-square over the number of restrictions"
    if len(tau_contrasts) > 1:
        return "Wald chi-square averaged over taus, matched to F by three moments"
    return "Wald chi-square with a shrunken covariance, matched to F by two moments"


def run_wald_tests_by_term(
    inference: BaseInference, terms: list[Array], tau_contrasts: Array
) -> tuple[FTest, list[FTest], int | None]:
    """Run `run_wald_test` on the contrasts of all ``terms`` jointly, and on each term separately.

    From a bootstrap, the joint test is that of the most significant term, with Sidak's adjustment.
    That preserves the power to detect one term among many. The term's index is returned last.
    """
    joint = None
    if not inference.draw_count:
        joint = run_wald_test(inference, np.vstack(terms), tau_contrasts)
    tests = [run_wald_test(inference, contrasts, tau_contrasts) for contrasts in terms]
    if joint or len(tests) == 1:
        return joint or tests[0], tests, None
    most_significant = min(tests, key=lambda test: (test.pvalue, -test.statistic))
    pvalue = -np.expm1(len(tests) * np.log1p(-min(most_significant.pvalue, 1 - 1e-16)))
    return most_significant._replace(pvalue=float(pvalue)), tests, tests.index(most_significant)


def _run_classical_test(
    inference: BaseInference,
    contrasts: Array,
    tau_contrasts: Array,
    deviations: Array,
    factors: Array,
) -> FTest:
    """Invert the covariance. With G clusters, the statistic is Hotelling's with G - 1 df."""
    nobs, df, cluster_count, _, support = inference.sample
    is_tau_used = tau_contrasts.any(axis=0)
    r = deviations.size
    if r > df and cluster_count:
        raise InferenceError(
            f"This method cannot test {r} restrictions on {cluster_count} clusters. Use se='boot'."
        )
    if r > 1 and cluster_count:
        satterthwaite = inference.satterthwaite
        dfs = np.array([satterthwaite.compute_df(contrasts, weights) for weights in tau_contrasts])
        if 1 / np.mean(1 / dfs) < LOW_DF_THRESHOLD:
            raise InferenceError(
                f"The effective number of clusters is too small to test these {r} restrictions "
                "jointly: this method would reject a true null far too often. Use se='boot'."
            )
    # Errors in the densities largely cancel between taus, so taus count less than terms.
    effective_count = deviations.shape[1] * np.sqrt(len(tau_contrasts))
    if (
        support is not None
        and r > _MAX_UNCHECKED_RESTRICTIONS
        and effective_count > _MAX_RESTRICTIONS_PER_ROW * support[is_tau_used].min()
    ):
        raise InferenceError(
            f"This method's density estimates use too few rows to test {r} restrictions jointly: "
            "it would reject a true null far too often. Use se='boot'."
        )
    factor = factors.reshape(r, -1)
    scale = np.abs(factor).max(axis=1).clip(1e-300)
    left_vectors, singular_values, _ = np.linalg.svd(factor / scale[:, None], full_matrices=False)
    if len(singular_values) < r or singular_values[-1] <= 1e-12 * singular_values[0]:
        raise InferenceError(f"The covariance of the {r} restrictions is singular. Use se='boot'.")
    z = (deviations.ravel() / scale) @ left_vectors / singular_values
    if cluster_count:
        return build_f_test(z @ z / r * (df - r + 1) / df, r, df - r + 1)
    tau_count = is_tau_used.sum()
    return build_f_test(z @ z / r, r, int(nobs * tau_count - r) if tau_count > 1 else df)


def _run_shrinkage_test(
    inference: BaseInference,
    directions: Array,
    tau_contrasts: Array,
    deviations: Array,
    factors: Array,
) -> FTest:
    """Standardize by a covariance shrunk toward the design's, and match two moments (Box, 1954).

    The shrinkage vanishes as rows, clusters and draws increase, which gives the classical
    statistic. One restriction gives the square of its t statistic.
    """
    q, B, satterthwaite = len(directions), inference.sample.factor_width, inference.satterthwaite
    # One restriction uses the method's degrees of freedom; several use the default method's.
    uses_method_df = q == 1 and (
        inference.common_df is None or np.linalg.matrix_rank(tau_contrasts) == 1
    )
    df = inference.df if uses_method_df else satterthwaite.compute_df
    # From here on, the restrictions are uncorrelated under the working covariance.
    root = np.linalg.cholesky(satterthwaite.working_cov)
    whitening = np.linalg.inv(np.linalg.qr((directions @ root).T, mode="r")).T
    directions = whitening @ directions
    deviations = deviations @ whitening.T
    factors = whitening @ factors
    z, standardized, inverse_dfs = [], [], []
    for tau_weights, deviation, factor in zip(tau_contrasts, deviations, factors, strict=True):
        variances, axes = np.linalg.eigh(factor @ factor.T)
        contrasts = inference.unwhiten(axes.T @ directions)
        inverse_df = np.mean(1 / df(contrasts, tau_weights))
        variance_noise = _estimate_variance_noise(inference, tau_weights)
        ridge = _SHRINKAGE * (q - 1) * (inverse_df + 1 / B) + variance_noise
        shrunk_variances = (variances + ridge * variances.mean()) / (1 + ridge)
        inverse_root = (axes / np.sqrt(shrunk_variances.clip(1e-300))).T
        z.append(inverse_root @ deviation)
        standardized.append(inverse_root @ factor)
        inverse_dfs.append(inverse_df)
    stacked = np.vstack(standardized)
    weights = stacked @ stacked.T if len(stacked) < stacked.shape[1] else stacked.T @ stacked
    df_num = compute_satterthwaite_df(weights)
    # Pooling the variances raises the degrees of freedom, which removes their leverage correction.
    between, total = (
        ((directions @ form) * directions).sum()
        for form in (satterthwaite.leverage_form, satterthwaite.working_cov)
    )
    inflation = _LEVERAGE_INFLATION * (between / total) * (1 - 1 / df_num)
    statistic = np.square(z).sum() / weights.trace() / (1 + inflation)
    df_denom = float(df_num / np.mean(inverse_dfs))
    if len(tau_contrasts) > 1:
        statistic, df_num = _match_skewness(statistic, weights)
    return build_f_test(statistic, df_num, df_denom)


def _estimate_variance_noise(inference: BaseInference, tau_weights: Array) -> float:
    """Return the approximate relative variance of a bootstrap variance, due to its density."""
    tau = inference.taus[np.abs(tau_weights).argmax()]
    return float(np.sqrt(inference.coef.shape[1] / (inference.sample.nobs * tau * (1 - tau))))


def _match_skewness(statistic: float, weights: Array) -> tuple[float, float]:
    """Fit a weighted mean of chi-squares to one chi-square by three moments (Pearson, 1959).

    Across taus a few weights dominate. Two moments then leave the far tail too thin, where
    the adjusted test of many terms is decided. The fit is linear, and reaches 0 at a positive
    statistic. So below `_MIN_LINEAR_F` it continues as a power with the same value and slope.
    """
    weights = weights / weights.trace()
    squared = weights @ weights
    c2 = squared.trace()
    c3 = (squared * weights).sum()
    slope = c3 / c2**2
    if (matched := 1 + (statistic - 1) * slope) < _MIN_LINEAR_F:
        start = 1 + (_MIN_LINEAR_F - 1) / slope
        matched = _MIN_LINEAR_F * (statistic / start) ** (slope * start / _MIN_LINEAR_F)
    return matched, round(float(c2**3 / c3**2), 9)


def compute_bands_over_taus(inference: BaseInference, alpha: float) -> Array:
    """Return intervals, of shape (K, p, 2), that are simultaneous over taus for each coefficient.

    The correlations set each interval's level, and `_find_critical_values` allows for noise.
    """
    inference = inference.interval_inference
    standard_errors, df = inference.bse(), inference.dfs()
    K, p = standard_errors.shape
    factor = inference.factor(np.eye(K))
    if K > 1:
        sample = inference.sample
        if sample.cluster_count:
            df = np.array([inference.compute_effective_df(np.eye(p), unit) for unit in np.eye(K)])
        if sample.support is not None:
            df = 1 / (1 / df + 1 / (2 * sample.support[:, None]))
        elif inference.draw_count:
            df = np.minimum(df, inference.draw_count - 1)
    critical_values = np.zeros(standard_errors.shape)
    for j, is_used in enumerate(np.isfinite(standard_errors.T)):
        critical_values[is_used, j] = _find_critical_values(
            inference, factor[is_used, j], df[is_used, j], alpha, variance_noise=0
        )
    margins = np.multiply.outer(standard_errors * critical_values, [-1, 1])
    return np.asarray(inference.coef[..., None] + margins)


def compute_band_over_contrasts(
    inference: BaseInference, contrasts: Array, tau_weights: Array, alpha: float
) -> Array:
    """Return intervals, of shape (m, 2), that are simultaneous over the rows of ``contrasts``."""
    inference = inference.interval_inference
    standard_errors = inference.stderr(contrasts, tau_weights)
    is_used = standard_errors > 0
    support, is_joint = inference.sample.support, is_used.sum() > 1
    compute_df = (
        inference.compute_effective_df if is_joint and inference.draw_count else inference.df
    )
    df = compute_df(contrasts, tau_weights)[is_used]
    if is_joint and support is not None:
        df = 1 / (1 / df + 1 / (2 * support[tau_weights != 0].min()))
    root = triangularize_factor(inference.factor(tau_weights[None])[0])
    tau = inference.taus[np.abs(tau_weights).argmax()]
    variance_noise = _BAND_NOISE_FRACTION * _estimate_variance_noise(inference, tau_weights)
    variance_noise /= (4 * tau * (1 - tau)) ** 0.25
    critical_values = np.zeros(len(contrasts))
    critical_values[is_used] = _find_critical_values(
        inference, contrasts[is_used] @ root, df, alpha, variance_noise
    )
    estimates = contrasts @ combine_taus(tau_weights, inference.coef)
    return np.asarray(estimates[:, None] + np.outer(standard_errors * critical_values, [-1, 1]))


def _find_critical_values(
    inference: BaseInference, factor: Array, df: Array, alpha: float, variance_noise: float
) -> Array:
    """Return the critical values of a simultaneous band for ``factor @ z``, with z Gaussian.

    Student's t at the tail from `_simulate_maximum` is correct if the standard errors have
    independent noise, as is assumed for a sandwich. A bootstrap's standard errors depend on the
    same few rows or clusters, so most of their noise is shared. The maximum is then a multivariate
    t, whose critical value is several times smaller on few degrees of freedom. Only the noise in
    excess of the most precise estimate's is treated as independent, and the larger value is used.
    ``variance_noise`` adds to the shared ``1 / df``: one low standard error causes non-coverage.
    """
    if not len(factor):
        return np.empty(0)
    tail, dimension = _simulate_maximum(factor, alpha)
    if not inference.draw_count:
        return np.asarray(-stdtrit(df, tail))
    shared_df = 1 / (np.mean(1 / df) + variance_noise * (1 - 1 / dimension))
    # Scheffe's critical value over its normal limit, which is exact for a whole linear subspace.
    inflation = dimension * fdtri(dimension, shared_df, 1 - alpha) / chdtri(dimension, alpha)
    # From LOW_DF_THRESHOLD up, the two differ little, and the conservative one is used.
    independent_df = 1 / np.maximum(1 / df - 1 / df.max(), 1 / np.maximum(df, LOW_DF_THRESHOLD))
    independent_t = stdtrit(np.maximum(independent_df, _MIN_BAND_DF), tail)
    independent_t = -np.minimum(independent_t, stdtrit(df, alpha / 2))
    return np.asarray(np.maximum(independent_t, -ndtri(tail) * np.sqrt(inflation)))


def _simulate_maximum(factor: Array, alpha: float) -> tuple[float, float]:
    """Return the tail probability of each Gaussian in ``factor @ z``, for a joint level ``alpha``.

    Also returns the degrees of freedom of the chi-square that best matches their largest square.
    """
    unit_rows = factor / np.hypot.reduce(factor, axis=1)[:, None]
    if len(unit_rows) <= unit_rows.shape[1]:
        eigenvalues, eigenvectors = np.linalg.eigh(unit_rows @ unit_rows.T)
        unit_rows = (eigenvectors * np.sqrt(eigenvalues.clip(0))) @ eigenvectors.T
    normals = _draw_normals(unit_rows.shape[1])
    maxima = np.zeros(_BAND_DRAW_COUNT)
    for block in np.array_split(unit_rows, len(unit_rows) // 100 + 1):
        np.maximum(maxima, np.abs(block @ normals).max(axis=0), out=maxima)
    # The level of each interval lies between the pointwise one and Bonferroni's.
    tail = np.clip(ndtr(-np.quantile(maxima, 1 - alpha)), alpha / 2 / len(unit_rows), alpha / 2)
    squares = maxima**2
    return float(tail), float(np.clip(2 * squares.mean() ** 2 / squares.var(), 1, len(unit_rows)))


@lru_cache(maxsize=1)
def _draw_normals(count: int) -> Array:
    return np.random.default_rng(0).standard_normal((count, _BAND_DRAW_COUNT))
