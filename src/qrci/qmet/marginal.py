"""The marginal fits of all predictors, and the test of whether any has an effect."""

from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np
import pandas as pd
from scipy.special import chdtri

from qrci import _parallel
from qrci._typing import Array, ColumnLike, MatrixLike, Seed, TausLike
from qrci._validation import check_choice, check_fraction, check_taus, format_items
from qrci.errors import emit_warning
from qrci.inference.diagnostics import detect_point_mass
from qrci.qmet import _adjust, _engine
from qrci.qmet._basis import Basis
from qrci.qmet._covariates import CovariatesLike
from qrci.qmet._fits import MarginalFitter
from qrci.qmet._hits import ScreenState
from qrci.qmet._inputs import Candidates, ScreenMissingPolicy, prepare_inputs
from qrci.qmet._settings import METHODS, Settings
from qrci.qmet._standard_errors import compute_standard_errors
from qrci.qmet.screen import MarginalTest

# Up to this many cells, fitting every predictor takes under a second, so it is the default.
_MAX_DEFAULT_GAIN_CELLS = 10**7


def marginal_fit(
    y: ColumnLike,
    X: MatrixLike,
    tau: float = 0.5,
    *,
    se: bool = True,
    given: CovariatesLike = None,
    weights: ColumnLike | None = None,
    missing: ScreenMissingPolicy = "raise",
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> pd.DataFrame:
    r"""Fit the quantile regression of y on an intercept and each column of X in turn, exactly.

    Parameters
    ----------
    y, X, given, weights, missing, n_jobs, progress
        As for `marginal_test`.
    tau : float
    se : bool
        False omits ``se`` and ``t``, which take two more fits for each predictor.

    Returns
    -------
    DataFrame
        For each predictor: ``intercept``, ``slope``, its standard error ``se``, ``t``, and the
        minimised ``loss``.

    Warns
    -----
    qrci.errors.InferenceWarning
        For constant columns, whose rows are NaN, and for columns whose standard error is NaN
        because their density cannot be estimated.

    Notes
    -----
    Each predictor k is fitted alone:

    .. math:: \min_{a, \theta} \sum_i \rho_\tau(y_i - a - \theta x_{ik})

    ``se`` is the nid sandwich's, but is increased where ``|t|`` would exceed both 1.96 and a bound
    from the rank score test. It is NaN where fewer than two effective rows are expected between the
    fits that estimate the density.

    References
    ----------
    Wang, H. J., McKeague, I. W. and Qian, M. (2018). Testing for marginal linear effects in
    quantile regression. *Journal of the Royal Statistical Society B*.

    Examples
    --------
    >>> import numpy as np
    >>> from qrci import qmet
    >>> X = np.random.default_rng(0).normal(size=(200, 20))
    >>> y = 2 * X[:, 3] + np.random.default_rng(1).normal(size=200)
    >>> int(qmet.marginal_fit(y, X)["loss"].argmin())
    3
    """
    check_choice(se, "se", (True, False))
    inputs = prepare_inputs(y, X, given, None, missing, weights)
    candidates = inputs.candidates
    fitter = MarginalFitter(inputs.y, candidates, check_fraction(tau, "tau"))
    [scan] = _engine.fit_all_predictors([fitter], se, n_jobs, progress)
    g, names = fitter.covariate_count, candidates.names[candidates.active_indices]
    is_constant = (scan.widths == 0) | np.isinf(scan.gains)
    scales = np.where(is_constant, np.nan, scan.scales[:, 0]) / fitter.residual_scale
    slope = scan.coefs[:, g] / scales
    # Each predictor was fitted less its projection on the covariates, which has an intercept too.
    intercept_row = candidates.whitening_matrix[0]
    job = partial(_project_predictors, candidates, candidates.projector @ intercept_row)
    projections = _parallel.run_tasks(job, candidates.block_ranges, n_jobs, progress, "intercepts")
    intercept = (scan.coefs[:, :g] + fitter.offset) @ intercept_row * fitter.residual_scale
    intercept -= slope * np.concatenate(projections)
    loss = np.where(is_constant, np.nan, scan.losses * fitter.residual_scale * inputs.mean_weight)
    if is_constant.any():
        emit_warning(
            f"The constant predictors {format_items(names[is_constant])} have NaN estimates."
        )
    columns = {"intercept": intercept, "slope": slope}
    if scan.covariance is not None:
        standard_errors = compute_standard_errors(fitter, scan, n_jobs, progress) / scales
        columns |= {"se": standard_errors, "t": slope / standard_errors}
        if (is_undefined := np.isnan(standard_errors) & ~is_constant).any():
            emit_warning(
                f"The density cannot be estimated for {format_items(names[is_undefined])}, so se "
                "is NaN: their values are rare, or the response is tied."
            )
    return pd.DataFrame(columns | {"loss": loss}, index=names.rename("predictor"))


def _project_predictors(candidates: Candidates, direction: Array, span: range) -> Array:
    column_indices = candidates.active_indices[span]
    x = candidates.reader.read_columns(column_indices)
    return np.asarray(candidates.expand_predictors(x, column_indices)[0][:, 0] @ direction)


def marginal_test(
    y: ColumnLike,
    X: MatrixLike,
    tau: TausLike = 0.5,
    *,
    method: str = "auto",
    n_boot: int | None = None,
    c: float | Literal["double"] | None = None,
    alpha: float = 0.05,
    given: CovariatesLike = None,
    basis: Basis = None,
    weights: ColumnLike | None = None,
    groups: ColumnLike | None = None,
    missing: ScreenMissingPolicy = "raise",
    gain: bool | None = None,
    rng: Seed = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> MarginalTest:
    """Test whether any of many predictors has a marginal effect on a quantile of y, and which.

    Parameters
    ----------
    y : array_like of shape (n,)
    X : array_like, DataFrame or sparse matrix of shape (n, p)
        Without an intercept. p may be much larger than n. Constant columns are excluded. It may be
        a memmap, or any object with a shape that can be sliced by columns, and is read in blocks.
    tau : float or list of float
        Several are tested together, by the sum of squares or, for "bonferroni" and "aov", by
        Bonferroni's bound.
    method : {"auto", "adaptive", "score", "bonferroni", "aov", "cpb"}
        "auto" runs the adaptive bootstrap where that holds its level, and otherwise the score
        method; it examines y and X only separately. "bonferroni" adjusts the p marginal t
        tests. "aov" is the rank score test of the full model, for p < n. "cpb", the ordinary
        bootstrap, is invalid, and is included for comparison.
    n_boot : int, default 999
        The number of resamples or permutations. With 0, the score method takes one pass over X,
        and the test and ``p_fwer`` use Holm's bound.
    c : float or "double", default 10
        The adaptive bootstrap's pretest threshold is ``c * sqrt(tau (1 - tau) log n)``. "double"
        chooses c by a double bootstrap.
    alpha : float
        The level at which the summary counts hits, and for which the double bootstrap chooses c.
        It also limits which predictors the score method can select: see `MarginalTest`.
    given : list of column labels, array_like or DataFrame, optional
        Covariates to include in every fit: columns of X by name, or their values. Categorical and
        text columns are encoded as dummies.
    basis : int, {"quadratic", "cubic", "spline"} or callable, optional
        Expand each predictor: to a polynomial of this degree, a natural cubic spline of three
        columns, or the columns that a function of its n values returns.
    weights, groups : array_like, optional
        Each row's sampling or precision weight, and its cluster, such as a family or a batch.
    missing : {"raise", "drop", "by_column"}
        "drop" removes each row with a missing value in any column, which for wide data may be most.
        With "by_column", each predictor is fitted on the rows in which it is not missing.
    gain : bool, optional
        Whether the table has ``gain``, which takes an exact fit of every predictor. By default it
        does, but above ten million cells the score method reports NaN for predictors that are not
        eligible for selection. Every family-wise hit is eligible.
    rng, n_jobs, progress
        As for `qrci.inference.Bootstrap`.

    Returns
    -------
    MarginalTest

    Notes
    -----
    The adaptive method compares the t statistic of the predictor of minimum loss with a bootstrap
    that switches, by a pretest, to the limiting null distribution. The score method compares the
    largest rank score statistic with its permutation distribution.

    References
    ----------
    Wang, H. J., McKeague, I. W. and Qian, M. (2018). Testing for marginal linear effects in
    quantile regression. *Journal of the Royal Statistical Society B*.

    Westfall, P. H. and Young, S. S. (1993). *Resampling-Based Multiple Testing*. Wiley.

    Benjamini, Y. and Hochberg, Y. (1995). Controlling the false discovery rate. *Journal of the
    Royal Statistical Society B*.

    Examples
    --------
    >>> import numpy as np
    >>> from qrci import qmet
    >>> rng = np.random.default_rng(0)
    >>> X = rng.uniform(size=(200, 500))
    >>> test = qmet.marginal_test(3 * X[:, 7] + rng.normal(size=200), X, rng=0)
    >>> test.selected, test.method, test.pvalue < 0.01
    (7, 'adaptive', True)
    """
    check_choice(method, "method", METHODS)
    settings = Settings(method, n_boot, c, alpha, n_jobs, progress)
    taus = check_taus(tau)
    check_choice(gain, "value of gain", (None, True, False))
    inputs = prepare_inputs(y, X, given, basis, missing, weights, groups)
    candidates = inputs.candidates
    settings.check_c_applies(candidates)
    seed = _parallel.derive_seed(rng)
    run = _engine.run_test(inputs.y, candidates, taus, settings, seed, with_score_tests=True)
    outcome, fitters, scans, score_tests = run
    assert score_tests is not None
    (chi2, robust_chi2, pvalues, widths), permutations, p_fwer, _ = score_tests
    chi2 = np.minimum(chi2, robust_chi2)
    notes = [
        _engine.POINT_MASS_NOTE.format(fitter.tau)
        for fitter in fitters
        if detect_point_mass(fitter.null_solution)[0].size
    ]
    if outcome.warning:
        emit_warning(outcome.warning)
        notes.append(outcome.warning)
    names = candidates.names[candidates.active_indices].rename("predictor")
    is_tested = widths > 0
    columns = {}
    if gain is not False:
        gains = outcome.eligible_gains
        if gains is None or gain or candidates.cell_count <= _MAX_DEFAULT_GAIN_CELLS:
            scans = scans or _engine.fit_all_predictors(fitters, False, n_jobs, progress)
            gains = np.array([scan.gains for scan in scans])
        loss_scales = np.array([[fitter.residual_scale * inputs.mean_weight] for fitter in fitters])
        columns["gain"] = (loss_scales * gains).sum(axis=0)
    # Bonferroni's method orders the predictors by their Wald statistics, so it reports those.
    wald_chi2 = outcome.chi2 if outcome.method == "bonferroni" else None
    columns["chi2"] = (chi2.T if wald_chi2 is None else wald_chi2).sum(axis=0)
    selected = outcome.selected
    order = np.argsort(-outcome.criterion.sum(axis=0), kind="stable")
    order = np.r_[selected, order[(order != selected) & is_tested[order]]]
    table = pd.DataFrame(columns, index=names).iloc[order].copy()
    combined_pvalues = _adjust.combine_simes(pvalues[order]).clip(_engine.MIN_PVALUE)
    table["pvalue"] = combined_pvalues
    table["p_fwer"] = p_fwer[order].clip(combined_pvalues)
    table["p_fdr"] = _adjust.adjust_benjamini_hochberg(combined_pvalues)
    state = ScreenState(
        y=inputs.y,
        candidates=replace(candidates, basis=None),
        column_indices=candidates.active_indices[order],
        taus=np.take(taus, chi2[order].argmax(axis=1)),
        has_basis=candidates.basis is not None,
        max_width=int(widths.max()),
        null_maxima=None if permutations is None else permutations.maxima,
        alpha=settings.alpha,
    )
    selected_names = names[outcome.selected_by_tau].tolist()
    return MarginalTest(
        pvalue=float(outcome.pvalue),
        statistic=float(outcome.statistic),
        selected=names[[selected]].item(),
        selected_by_tau=pd.Series(selected_names, pd.Index(taus, name="tau")),
        method=outcome.method,
        reason=outcome.reason,
        c=outcome.c,
        null_distribution=outcome.null_draws,
        table=table,
        set_aside=names[~is_tested].tolist(),
        nobs=len(inputs.y),
        n_missing=inputs.n_missing,
        inflation=float(chdtri(1, np.median(combined_pvalues)) / chdtri(1, 0.5)),
        notes=tuple(notes),
        _state=state,
    )
