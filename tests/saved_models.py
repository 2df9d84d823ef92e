"""The models behind the saved files in data/, which must load in every release."""

import numpy as np
import pandas as pd
from oracles import make_base_frame

from qrci import (
    AdditiveQuantReg,
    CensoredQuantReg,
    CountQuantReg,
    LocationScaleQuantReg,
    QuantReg,
    SurveyDesign,
    pool_imputations,
)


def make_frame(row_count):
    data = make_base_frame(row_count)
    return data.assign(
        z=np.cos(data.i**2),
        g=np.array(["a", "b", "\u00e5"])[data.i % 3],
        size=pd.Categorical.from_codes(data.i % 2, ["small", "big"], ordered=True),
        day=pd.Timestamp("2020-01-01", tz="Europe/Oslo") + pd.to_timedelta(data.i % 7, "D"),
        unit=data.i % 10,
        one=1,
    )


# The saved formulas call this function by name.
def squash(x):
    return x / (1 + x)


def fit_format_1_models():
    data, knots = make_frame(240), [0.3, 0.6]  # noqa: F841
    formula = "y ~ bs(x, knots=knots) + poly(z, 2) + C(g, Sum) + size:center(z**3) + squash(i)"
    results = {
        "plain": QuantReg.from_formula(formula, data).fit(se="ker"),
        "path": QuantReg.from_formula(
            "log(y + 9) ~ ns(x, 3) + cc(z, 3, constraints='center')", data
        ).fit([0.8, 0.2], se="ker", noncrossing=True),
        "panel": QuantReg.from_formula(
            "y ~ x + I(unit > 4) | unit + day", data, collinear="drop"
        ).fit(),
        "lasso": QuantReg(data.y, data[["x", "z", "i", "one"]]).fit_regularized(
            0.5, 0.1, unpenalized="x"
        ),
        "groups": QuantReg.from_formula(
            "y ~ scale(x) + I((g == 'a') * z)", data, by=["g", "size"]
        ).fit([0.3, 0.7], se="ker"),
    }
    for result in results.values():
        result.conf_int()
    return results


def make_panel_frame():
    """Return 30 units over 8 periods, with a response that depends on its lag."""
    data = make_frame(240).assign(w=lambda d: 1 + d.i % 4, firm=lambda d: d.i % 30)
    noise = np.sin(np.arange(270.0) ** 2).reshape(9, 30)
    series = [noise[0]]
    for period_noise in noise[1:]:
        series.append(np.arange(30) / 10 + 0.7 * series[-1] + period_noise)
    return data.assign(period=data.i // 30, level=np.ravel(series[1:]), lag=np.ravel(series[:-1]))


def fit_format_2_models():
    data = make_panel_frame()
    create_model = QuantReg.from_formula
    model, lasso = create_model("y ~ x + z", data), create_model("y ~ x + z + i + g", data)
    results = {
        "single": create_model("y ~ x + z", data, weights="w", groups="firm").fit(0.25),
        "sandwich": model.fit([0.3, 0.5, 0.7], se="nid"),
        "constrained": model.fit([0.3, 0.6], constraints="z >= 1"),
        "lag": create_model("level ~ lag + x | firm", data, time="period").fit(),
        "lasso": lasso.fit_regularized([0.3, 0.7], 0.02, unpenalized="x"),
        "groups": create_model("y ~ x + z | size", data, by="g").fit(se="nid"),
        "additive": AdditiveQuantReg.from_formula("y ~ s(x, k=5) + z + (1 | g)", data).fit(
            [0.3, 0.7]
        ),
    }
    for result in results.values():
        result.conf_int()
        result.prediction_interval(data.head(8), 0.2)
    # A lasso's path is saved only if it has been computed.
    _ = results["lasso"].path
    return results


def fit_format_2_kinds():
    data, taus = make_panel_frame(), [0.3, 0.6]
    clipped = data.assign(y=data.y.clip(upper=2.4), died=(data.y < 2.4) & (data.i % 5 > 0))
    design = SurveyDesign(weights="w", strata="g", psu="firm")
    imputed = (data.assign(x=data.x + np.cos(data.i * k) / 9) for k in (1, 2, 3))
    results = {
        "events": CensoredQuantReg.from_formula("y ~ x", clipped, event="died").fit([0.3, 0.95]),
        "limits": CensoredQuantReg.from_formula("y ~ x", clipped, upper=2.4).fit(taus),
        "count": CountQuantReg.from_formula("unit ~ x", data, exposure="w").fit(taus),
        "location_scale": LocationScaleQuantReg.from_formula("y ~ x + z | firm", data).fit(taus),
        "corrected": QuantReg.from_formula("y ~ x + z | firm", data).fit(taus).correct_bias(),
        "survey": QuantReg.from_formula("y ~ x + z", data, survey=design).fit(taus),
        "pooled": pool_imputations(QuantReg.from_formula("y ~ x", x).fit(taus) for x in imputed),
    }
    for result in results.values():
        result.conf_int()
    return results


def flatten_values(table):
    return np.asarray(table, dtype=float).ravel()


def compute_outputs(result, names):
    """Return the outputs of ``result`` that have the given names, as flat arrays."""
    data = make_panel_frame()
    new = data.head(8)
    functions = {
        "params": lambda: result.params,
        "predict": lambda: result.predict(new),
        "score": lambda: result.score(data),
        "summary_frame": lambda: result.summary_frame().select_dtypes("number"),
        "cov_params": lambda: result.cov_params(),
        "prediction_interval": lambda: result.prediction_interval(new, 0.2),
        "edf": lambda: result.edf,
        "smooth_tests": lambda: result.smooth_tests,
        "path": lambda: result.path,
        "max_tau": lambda: result.max_tau,
        "share_inside": lambda: result.share_inside,
        "location_scale_frame": lambda: result.location_scale_frame(),
        "fraction_missing_information": lambda: result.fraction_missing_information,
        "band": lambda: result.conf_int(simultaneous=True),
        "test_no_effect": lambda: result.test_no_effect("x").pvalue,
    }
    return {name: flatten_values(functions[name]()) for name in names}
