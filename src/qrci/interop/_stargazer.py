"""The adapter for stargazer."""

import html
from typing import Any

lazy from stargazer.label import Label
lazy from stargazer.stargazer import Stargazer
lazy from stargazer.translators import register_class

from qrci._summary import escape_latex
from qrci.results import SingleResults


def register_stargazer() -> None:
    """Let ``stargazer.stargazer.Stargazer`` accept results, with their quantile and method.

    A further row lists the absorbed factors.
    """
    register_class(SingleResults, _extract_model_data)
    # stargazer has no public API to add a row to every table. It omits a row that no model has.
    rows = {"method": "Method", "quantile": "Quantile", "fixed_effects": "Fixed effects"}
    for key, label in rows.items():
        if (key, key, label) not in Stargazer._auto_stats:
            Stargazer._auto_stats.insert(0, (key, key, label))
            setattr(Stargazer, f"show_{key}", True)


def _extract_model_data(result: SingleResults) -> dict[str, Any]:
    class TextLabel(Label):  # type: ignore[misc]
        """Text for each output format. It ignores the numeric format that stargazer applies."""

        def __format__(self, spec: str) -> str:
            return repr(self)

    table = result.__maketables_coef_table__
    absorbed = ", ".join(result.fixed_effects)
    effects = TextLabel({"LaTeX": escape_latex(absorbed), "html": html.escape(absorbed)})
    return dict.fromkeys(["r2", "r2_adj", "f_statistic", "f_p_value", "resid_std_err"]) | {
        "dependent_variable": result.endog_names,
        "cov_names": table.index.to_numpy(),
        "cov_values": table["b"],
        "cov_std_err": table["se"],
        "p_values": table["p"],
        "conf_int_low_values": table["ci95l"],
        "conf_int_high_values": table["ci95u"],
        "pseudo_r2": result.__maketables_stat__("pseudo_r2"),
        "nobs": result.nobs,
        "quantile": f"{result.tau:g}",
        "method": result.cov_type,
        "fixed_effects": effects if absorbed else None,
        "degree_freedom": getattr(result, "df_model", None),
        "degree_freedom_resid": getattr(result, "df_resid", None),
    }
