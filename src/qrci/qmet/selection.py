"""Forward selection by repeated marginal tests."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd

from qrci import _parallel, plotting
from qrci._formula.consistency_check import ReferenceRows
from qrci._solver import Problem, solve_problem
from qrci._summary import Summary, format_number
from qrci._typing import Array, AxesLike, ColumnLike, Figure, MatrixLike, Seed
from qrci._validation import check_choice, check_count, check_fraction
from qrci.errors import InferenceError, InputError, emit_warning
from qrci.inference.diagnostics import detect_point_mass
from qrci.qmet import _engine
from qrci.qmet._basis import Basis, expand_basis, orthonormalize_columns
from qrci.qmet._covariates import MIN_RESIDUAL_DF, CovariatesLike
from qrci.qmet._fits import MarginalFitter
from qrci.qmet._inputs import Candidates, ScreenMissingPolicy, prepare_inputs
from qrci.qmet._prediction import SelectedModel, SelectedPredictor
from qrci.qmet._settings import METHODS, Settings

# A row whose selected predictor is missing keeps this fraction of its weight, in case it is the
# only row with some level of a covariate.
_MISSING_ROW_WEIGHT = 1e-7


@dataclass(frozen=True, eq=False, repr=False)
class ForwardSelection:
    """The result of `forward_select`.

    Attributes
    ----------
    selected : list
        The predictors, in the order in which they entered.
    table : DataFrame
        A row for each step: its ``predictor``, ``slope`` (NaN with a basis), ``statistic``,
        ``pvalue`` and ``method``, the mean check ``loss`` with it included, and whether it
        ``entered``. If the test stopped the selection, the last row's predictor did not enter.
    tau, alpha : float
    notes : tuple of str
        Caveats about the result.
    """

    selected: list[Hashable]
    table: pd.DataFrame
    tau: float
    alpha: float
    notes: tuple[str, ...]
    _model: SelectedModel

    def __repr__(self) -> str:
        facts = {"Quantile": f"{self.tau:g}", "Predictors selected": f"{len(self.selected):,}"}
        rows = []
        for step, name, *values in self.table.itertuples():
            cells = (format_number(x) if isinstance(x, float) else str(x) for x in values)
            rows.append([str(name), str(step), *cells])
        header = ["predictor", "step", *self.table.columns[1:]]
        return Summary("Forward selection", facts, header, rows, self.notes).as_text()

    def predict(
        self,
        X: MatrixLike,
        *,
        given: MatrixLike | None = None,
        steps: int | None = None,
        scale: Literal["fitted", "response", "linear"] = "fitted",
    ) -> pd.Series:
        """Return the fitted quantile for new rows.

        Parameters
        ----------
        X : array_like, DataFrame or sparse matrix
            With the columns of the training X or, if both have names, at least those that are used.
        given : array_like, optional
            The new rows' covariates, if they were given as values. Names are matched.
        steps : int, optional
            Use only the predictors of the first ``steps`` steps.
        scale : {"fitted", "response", "linear"}
            As for a model's ``predict``. They are equal here, since y was passed as values.
        """
        check_choice(scale, "scale", ("fitted", "response", "linear"))
        max_steps = len(self.selected)
        step_count = max_steps if steps is None else check_count(steps, "steps", 0, max_steps)
        return self._model.predict_quantile(X, given, step_count)

    def plot(self, *, ax: AxesLike | None = None) -> Figure:
        """Plot each step's p-value and loss, on the pair of axes ``ax`` or in a new figure."""
        return plotting.plot_forward_selection(self.table, self.alpha, ax)


def forward_select(
    y: ColumnLike,
    X: MatrixLike,
    tau: float = 0.5,
    *,
    alpha: float = 0.05,
    n_steps: int | None = None,
    max_steps: int | None = None,
    conditional: bool | None = None,
    method: str = "auto",
    n_boot: int | None = None,
    c: float | Literal["double"] | None = None,
    given: CovariatesLike = None,
    basis: Basis = None,
    weights: ColumnLike | None = None,
    groups: ColumnLike | None = None,
    missing: ScreenMissingPolicy = "raise",
    rng: Seed = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> ForwardSelection:
    """Add predictors one at a time, for as long as the marginal test rejects.

    Parameters
    ----------
    y, X, n_boot, c, given, basis, weights, groups, missing, rng, n_jobs, progress
        As for `marginal_test`. With "by_column", a predictor enters with the slope of its complete
        rows, and its missing values are then imputed by its median.
    tau : float
    alpha : float
        Stop at the first p-value above this. It is also each step's ``alpha`` in `marginal_test`.
    n_steps : int, optional
        Take this many steps regardless of the p-values.
    max_steps : int, optional
        Stop after this many steps, if the test has not stopped it sooner.
    conditional : bool, optional
        False, the default, subtracts each selected effect from y and tests the other predictors on
        the residual. True tests them given those selected, and refits all of those at each step.
    method : str
        As for `marginal_test`, or "wald": the comparator FWD, which is always conditional, and
        adds the predictor with the smallest Wald p-value. That p-value ignores the selection.

    Returns
    -------
    ForwardSelection

    Notes
    -----
    Each step is a `marginal_test` of the remaining predictors. The p-values are not adjusted for
    the number of steps.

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
    >>> np.array(qmet.forward_select(y, X, n_steps=1).selected).tolist()
    [3]
    """
    check_choice(method, "method", (*METHODS, "wald"))
    conditional_choices = (None, True) if method == "wald" else (None, True, False)
    check_choice(conditional, "conditional", conditional_choices)
    if n_steps is not None and max_steps is not None:
        raise TypeError(f"Pass n_steps or max_steps, not both; got {n_steps=} and {max_steps=}.")
    settings = Settings(method, n_boot, c, alpha, n_jobs, progress)
    if n_steps is None and settings.is_resampling and 0 < settings.draw_count < 1 / alpha - 1:
        raise InputError(
            f"With n_boot = {settings.draw_count}, no p-value can reach alpha = {alpha:g}."
        )
    tau = check_fraction(tau, "tau")
    inputs = prepare_inputs(y, X, given, basis, missing, weights, groups)
    candidates, response = inputs.candidates, inputs.y
    settings.check_c_applies(candidates)
    seed = _parallel.derive_seed(rng)
    step_limit = next((value for value in (n_steps, max_steps) if value is not None), len(response))
    is_conditional = conditional or method == "wald"
    fit = solve_problem(Problem(candidates.covariates, response, candidates.weights), tau)
    model = SelectedModel([], [fit.coef], candidates.names, candidates.basis, inputs.layout)
    rows = []
    subtracted_coef = np.empty(0)
    refitted_columns = candidates.covariates
    notes = dict[str, str]()
    for step in range(check_count(step_limit, "n_steps or max_steps", maximum=2**62)):
        try:
            outcome = _test_candidates(response, candidates, tau, settings, seed + step)
        except (_engine.NoCandidatesError, InferenceError) as error:
            if not step:
                raise
            if n_steps is not None or isinstance(error, InferenceError):
                emit_warning(f"The selection ended after {step} steps. {error}")
            break
        predictor, columns, step_weights = _build_selected_predictor(candidates, outcome.selected)
        g = refitted_columns.shape[1]
        step_design = np.column_stack([refitted_columns, columns])
        previous_fit, fit = fit, solve_problem(Problem(step_design, response, step_weights), tau)
        has_entered = n_steps is not None or outcome.pvalue <= alpha
        point_masses = [detect_point_mass(previous_fit), detect_point_mass(fit)]
        is_on_point_mass = any(is_large for _, is_large in point_masses)
        if any(directions.size for directions, _ in point_masses):
            notes["point mass"] = _engine.POINT_MASS_NOTE.format(tau)
        if outcome.warning:
            notes.setdefault("method", outcome.warning)
        name = model.names[[predictor.column_index]].item()
        slope = fit.coef[g] if model.basis is None else np.nan
        loss = fit.objective / fit.problem.design.total_weight
        test_fields = outcome.statistic, outcome.pvalue, outcome.method
        rows.append((name, slope, *test_fields, loss, has_entered))
        if not has_entered:
            break
        model.predictors.append(predictor)
        model.coefs.append(np.concatenate([fit.coef[:g], subtracted_coef, fit.coef[g:]]))
        remaining = np.delete(candidates.active_indices, outcome.selected)
        candidates = replace(candidates, active_indices=remaining)
        if is_conditional:
            refitted_columns = step_design
        else:
            response = response - columns @ fit.coef[g:]
            subtracted_coef = np.append(subtracted_coef, fit.coef[g:])
        # On a point mass, subtracting the slope leaves the association in y, and a correlated
        # predictor could enter next. So later tests condition on this predictor in either mode.
        if is_conditional or is_on_point_mass:
            covariates = np.column_stack([candidates.covariates, columns])
            candidates = replace(candidates, covariates=covariates)
    for note in notes.values():
        emit_warning(note)
    header = ["predictor", "slope", "statistic", "pvalue", "method", "loss", "entered"]
    table = pd.DataFrame(rows, pd.RangeIndex(1, len(rows) + 1, name="step"), header)
    selected = [row[0] for row in rows if row[-1]]
    return ForwardSelection(selected, table, tau, alpha, tuple(notes.values()), model)


def _build_selected_predictor(
    candidates: Candidates, index: int
) -> tuple[SelectedPredictor, Array, Array | None]:
    """Return the active predictor at ``index``, its design columns, and the weights for its fit."""
    column_index = int(candidates.active_indices[index])
    basis, weights = candidates.basis, candidates.weights
    x = candidates.reader.read_floats([column_index])
    is_complete = ~np.isnan(x[0])
    x[0, ~is_complete] = np.quantile(x[0, is_complete], 0.5, method="lower")
    columns = expand_basis(basis, x, x)
    is_used = orthonormalize_columns(columns, candidates.whitened_covariates, weights)[1][0] > 0
    reference_rows = (
        ReferenceRows.from_training_values({"x": x[0]}, columns[0].T) if callable(basis) else None
    )
    if not is_complete.all():
        weights = (1 if weights is None else weights) * (is_complete + _MISSING_ROW_WEIGHT)
    predictor = SelectedPredictor(column_index, x, is_used, reference_rows)
    return predictor, columns[0, is_used].T, weights


def _test_candidates(
    y: Array, candidates: Candidates, tau: float, settings: Settings, seed: int
) -> _engine.Outcome:
    """Test the remaining candidates, and select one."""
    min_row_count = candidates.covariates.shape[1] + MIN_RESIDUAL_DF
    if not len(candidates.active_indices) or len(y) < min_row_count:
        raise _engine.NoCandidatesError("No predictors remain, or too few rows to test another.")
    if settings.method != "wald":
        run = _engine.run_test(y, candidates, [tau], settings, seed, with_score_tests=False)
        return run.outcome
    _engine.check_method_support(candidates, "wald")
    fitters = [MarginalFitter(y, candidates, tau)]
    scans = _engine.fit_all_predictors(fitters, True, settings.n_jobs, settings.progress)
    return _engine.select_min_wald_pvalue(fitters, scans)
