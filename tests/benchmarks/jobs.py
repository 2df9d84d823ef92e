"""Jobs and R code that several benchmark sections share."""

from harness import to_formula_data

from qrci import QuantReg, inference

R_FIT = "f <- rq(y ~ ., data = d, method = 'fn')"
BOOTSTRAPS = ["xy", "wxy", "pwy", "mcmb", "wild"]


def fit_arrays(y, X, tau=0.5, **options):
    return QuantReg(y, X, **options).fit(tau)


def create_formula_job(y, X, tau=0.5, **options):
    data, formula = to_formula_data(y, X)
    return lambda: QuantReg.from_formula(formula, data, **options).fit(tau)


def create_interval_job(result, se, **options):
    """Return a job that recomputes an interval. Results for a method instance are never cached."""
    options |= {"interpolate": True} if se in ("riid", "rnid") else {}  # as quantreg does
    method = inference.registry.resolve_method(se, **options)
    return lambda: result.infer(method).conf_int()


def get_r_summary_code(se):
    if se in ("riid", "rnid"):
        return f"summary(f, se = 'rank', alpha = 0.05, iid = {'TF'[se == 'rnid']})"
    if se in ("iid", "nid", "ker"):
        return f"summary(f, se = '{se}')"
    return f"summary(f, se = 'boot', bsmethod = '{se}', R = 200)"
