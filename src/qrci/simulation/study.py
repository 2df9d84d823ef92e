"""Monte Carlo coverage studies and their results."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, cast

import numpy as np
import pandas as pd

from qrci import _parallel, plotting
from qrci._data.matrices import as_matrix, make_default_names
from qrci._summary import Summary, format_confidence_level, format_number
from qrci._typing import Array, AxesLike, Figure, Seed, TausLike
from qrci._validation import check_alpha, check_choice, check_count, check_taus
from qrci.errors import (
    CollinearityError,
    DataRequiredError,
    InferenceError,
    InputError,
    SolverError,
)
from qrci.inference import Method
from qrci.inference.diagnostics import diagnose_fit
from qrci.inference.registry import get_option_names, label_methods, resolve_method
from qrci.inference.runner import run_inference
from qrci.models.quantreg import QuantReg
from qrci.results import BaseResults, Results, SavedGroups, SavedResults
from qrci.simulation.designs import DESIGNS, Dataset, Design
from qrci.simulation.fitted import MAX_OBSERVATIONS, FittedProcess, ResampledRows

_INDEPENDENT_METHODS = ("boot", "iid", "nid", "riid", "rnid", "xy", "pwy", "mcmb", "wxy")
_CLUSTERED_METHODS = ("boot", "nid", "ker", "xy", "wxy", "cluster")
_MEASURE_LABELS = {"coverage": "Coverage", "length": "Mean length", "length_sd": "SD of length"}
# Up to this many intervals, the startup time of processes exceeds their speedup over threads.
_MAX_THREADED_INTERVALS = 3000


@dataclass(frozen=True, eq=False, repr=False)
class CoverageStudy:
    """The result of `coverage`.

    Attributes
    ----------
    table : DataFrame
        A row for each n, tau, method and term. ``coverage`` is over the runs that gave an
        interval; ``length`` (the mean) and ``length_sd`` are over those that gave a bounded one.
        Each has its Monte Carlo error in a column ending in ``_mcse``. ``failures`` and
        ``unbounded`` count the excluded runs. ``length_median`` is over all intervals.
    reasons : Series
        The number of failed runs, by method and error message.
    reps : int
    alpha : float
    """

    table: pd.DataFrame
    reasons: pd.Series
    reps: int
    alpha: float

    def __repr__(self) -> str:
        facts = {"Confidence level": format_confidence_level(self.alpha), "Runs": f"{self.reps:,}"}
        rows = []
        for (n, tau, method, term), *values in self.table.itertuples():
            cells = (str(x) if isinstance(x, int) else format_number(x, 3) for x in values)
            rows.append([f"{n}, {method}, {term}", f"{tau:g}", *cells])
        header = ["n, method, term", "tau", *self.table]
        return Summary("Coverage study", facts, header, rows).as_text()

    def _repr_html_(self) -> str:
        return str(self.table.round(3)._repr_html_())

    def plot(
        self, measure: str = "coverage", term: Hashable = None, *, ax: AxesLike | None = None
    ) -> Figure:
        """Plot a line for each method: against tau with a panel for each n, or against n.

        Parameters
        ----------
        measure : {"coverage", "length", "length_sd"}
        term : str, optional
            The column of the design; by default, the last.
        ax : matplotlib.axes.Axes or array of them, optional
            One for each panel.
        """
        check_choice(measure, "measure", _MEASURE_LABELS)
        terms = self.table.index.unique("term")
        check_choice(term := terms[-1] if term is None else term, "term", terms)
        values = self.table[measure].xs(term, level="term").unstack("method", sort=False)
        has_several_taus = len(values.index.unique("tau")) > 1
        panel_level, x_label = ("n", "Quantile") if has_several_taus else ("tau", "n")
        panels = {
            f"{term}, {panel_level} = {key:g}": rows.droplevel(panel_level).sort_index()
            for key, rows in values.groupby(panel_level)
        }
        target = 1 - self.alpha if measure == "coverage" else None
        return plotting.plot_study(panels, (x_label, _MEASURE_LABELS[measure]), target, ax)


def coverage(
    design: str | Design | Results[Any, Any],
    methods: Iterable[str | Method] | None = None,
    n: int | Sequence[int] | None = None,
    tau: TausLike | None = None,
    *,
    resample: bool = False,
    reps: int = 1000,
    alpha: float = 0.05,
    rng: Seed = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> CoverageStudy:
    """Measure by simulation how often each method's interval covers the true coefficient.

    Parameters
    ----------
    design : str, callable or fitted result
        A name in `DESIGNS`; a function ``(rng, n, tau)`` that returns ``(y, X, truth)`` or a
        `Dataset`; or a fitted model, to simulate from its quantile process on its X.
    methods : list of str or Method, optional
        By default boot, iid, nid, riid, rnid, xy, pwy, mcmb and wxy or, with groups, the
        methods that support them. All use the same samples, with a new seed for each sample.
    n : int or list of int, optional
        By default 200, or the fitted model's.
    tau : float or list of float, optional
        By default 0.5, or the fitted model's.
    resample : bool
        For a fitted model: draw its rows or clusters with replacement, with its coefficients as the
        true values. Unlike the quantile process, this preserves any misspecification.
    reps : int
        The number of runs for each n and tau.
    alpha : float
        One minus the level of the intervals.
    rng, n_jobs, progress
        As for `qrci.inference.Bootstrap`, but a long study runs on processes.

    Returns
    -------
    CoverageStudy

    Examples
    --------
    >>> from qrci import simulation
    >>> study = simulation.coverage("lognormal_scale", ["iid", "rnid"], n=100, reps=200, rng=0)
    >>> rates = study.table["coverage"].xs("x1", level="term").droplevel(["n", "tau"])
    >>> bool(rates["iid"] < 0.6 < 0.9 < rates["rnid"])
    True
    """
    if isinstance(design, SavedResults | SavedGroups):
        raise DataRequiredError(
            "coverage simulates from the fitted rows, which a result from qrci.load does not "
            "contain. Fit the model again, and pass that result as design."
        )
    if isinstance(design, BaseResults) and not isinstance(design, Results):
        raise InputError(
            f"coverage requires a fit with no penalty and no by=; got {type(design).__name__}. "
            "Fit the selected columns, or the rows of one group, with QuantReg(...).fit()."
        )
    result = design if isinstance(design, Results) else None
    taus = check_taus(tau if tau is not None else 0.5 if result is None else result.raw.taus)
    n = n if n is not None else 200 if result is None else result.nobs
    sizes = [check_count(size, "n", 2, MAX_OBSERVATIONS) for size in np.atleast_1d(n).tolist()]
    sizes = list(dict.fromkeys(sizes))
    reps = check_count(reps, "reps", 2)
    alpha = check_alpha(alpha)
    check_choice(resample, "resample", (True, False))
    if isinstance(design, Results):
        design = (ResampledRows if resample else FittedProcess)(design, taus)
    elif resample:
        raise InputError("resample=True resamples a fitted model, so it needs one as design.")
    elif not callable(design):
        check_choice(design, "design", DESIGNS)
        design = DESIGNS[design]
    seed = _parallel.derive_seed(rng)
    first_sample = Dataset(*design(_parallel.create_rng(seed), sizes[0], taus[0]))
    default_methods = _INDEPENDENT_METHODS if first_sample.groups is None else _CLUSTERED_METHODS
    method_by_label = label_methods(default_methods if methods is None else methods)
    settings = list(product(sizes, taus))
    blocks = _parallel.split_range(reps, min(25, 10_000 // max(sizes)))
    rngs = (getattr(method, "rng", None) for method in method_by_label.values())
    method_seeds = list(map(_parallel.derive_seed, rngs))
    job = partial(_run_replications, design, method_by_label, method_seeds, alpha, seed)
    interval_count = len(settings) * reps * len(method_by_label)
    prefer = "processes" if interval_count > _MAX_THREADED_INTERVALS else "threads"
    tasks = list(product(settings, blocks))
    batches = _parallel.run_tasks(job, tasks, n_jobs, progress, "coverage", prefer)

    bounds = np.concatenate([part for part, _ in batches]).reshape(len(settings), reps, -1, 2)
    X, names = as_matrix(first_sample.X)[:2]
    terms = first_sample.names or names or make_default_names(X)
    levels = ["n", "tau", "method", "term"]
    index = pd.MultiIndex.from_product([sizes, taus, list(method_by_label), terms], names=levels)
    table = pd.concat(map(_summarize_intervals, bounds)).set_axis(index)
    reasons = pd.Series(sum((counts for _, counts in batches), Counter()), dtype=int, name="runs")
    return CoverageStudy(table, reasons, reps, alpha)


def _run_replications(
    design: Design,
    methods: dict[str, Method],
    method_seeds: list[int],
    alpha: float,
    seed: int,
    task: tuple[tuple[int, float], range],
) -> tuple[Array, Counter[tuple[str, str]]]:
    """Return ``bounds - truth`` by run, method and term, and the count of each failure reason."""
    (n, tau), block = task
    bounds = []
    reasons = Counter[tuple[str, str]]()
    for run in block:
        rng = _parallel.create_rng(seed, n, round(tau * 2**30), run)
        y, X, truth, weights, groups, _ = Dataset(*design(rng, n, tau))
        truth = np.asarray(truth)
        if truth.shape != (shape := np.shape(cast(Array, X))[1:] or (1,)):
            raise InputError(
                f"design must return one true coefficient for each column of X: shape {shape}; "
                f"got {truth.shape}."
            )
        run_bounds = np.full((len(methods), len(truth), 2), np.nan)
        run_seed = _parallel.derive_seed(rng)
        bounds.append(run_bounds)
        try:
            fit = QuantReg(y, X, weights=weights, groups=groups).fit(tau).raw
        except (CollinearityError, SolverError) as error:
            reasons.update((label, str(error)) for label in methods)
            continue
        diagnosis = diagnose_fit(fit)
        for i, (label, method) in enumerate(methods.items()):
            try:
                run_method = _configure_method(method, run_seed ^ method_seeds[i])
                result = run_inference(run_method, fit, diagnosis)
                run_bounds[i] = result.conf_int(alpha)[0] - truth[:, None]
                reasons.update({(label, gap.reason) for gap in result.gaps})
            except (InferenceError, SolverError) as error:
                reasons[label, str(error)] += 1
    return np.array(bounds), reasons


def _configure_method(method: Method, seed: int) -> Method:
    """Return ``method`` with one thread, no progress bar and ``seed``, if it has those options."""
    overrides = {"n_jobs": 1, "progress": False, "rng": seed}
    names = overrides.keys() & get_option_names(method)
    return resolve_method(method, **{name: overrides[name] for name in names})


def _summarize_intervals(bounds: Array) -> pd.DataFrame:
    """Summarise ``bounds``, centred at the true values, with a row for each method and term."""
    lower, upper = bounds[..., 0], bounds[..., 1]
    is_failed = np.isnan(bounds).any(axis=-1)
    covered = pd.DataFrame(np.where(is_failed, np.nan, (lower <= 0) & (upper >= 0)))
    lengths = pd.DataFrame(np.where(np.isfinite(bounds).all(axis=-1), upper - lower, np.nan))
    rate = covered.mean()
    length_sd = lengths.std()
    return pd.DataFrame(
        {
            "coverage": rate,
            "coverage_mcse": np.sqrt(rate * (1 - rate) / covered.count()),
            "length": lengths.mean(),
            "length_mcse": lengths.sem(),
            "length_sd": length_sd,
            "length_sd_mcse": ((lengths - lengths.mean()) ** 2).sem() / (2 * length_sd),
            "failures": is_failed.sum(axis=0),
            "unbounded": np.isinf(bounds).any(axis=-1).sum(axis=0),
            "length_median": pd.DataFrame(upper - lower).median(),
        }
    )
