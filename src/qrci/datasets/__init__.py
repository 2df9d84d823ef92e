"""Three small data sets from the quantile regression literature."""

from importlib.resources import files

import pandas as pd

__all__ = ["load_barro", "load_engel", "load_stackloss"]


def _read_dataset(name: str) -> pd.DataFrame:
    with files(__name__).joinpath(f"{name}.csv").open("rb") as file:
        return pd.read_csv(file)


def load_engel() -> pd.DataFrame:
    """Load the income and food expenditure of 235 Belgian working-class households.

    Collected by Engel (1857), as used by Koenker and Bassett (1982).

    Returns
    -------
    DataFrame
        With the columns ``income`` and ``foodexp``.
    """
    return _read_dataset("engel")


def load_barro() -> pd.DataFrame:
    """Load 161 observations of national growth rates, with 13 covariates.

    Collected by Barro and Lee (1994), as used by Koenker and Machado (1999).

    Returns
    -------
    DataFrame
        The response is ``y_net``, the annual change in GDP per capita.
    """
    return _read_dataset("barro")


def load_stackloss() -> pd.DataFrame:
    """Load 21 daily observations of a plant that oxidises ammonia, from Brownlee (1965).

    Returns
    -------
    DataFrame
        With the columns ``air_flow``, ``water_temp``, ``acid_conc`` and ``stack_loss``.
    """
    return _read_dataset("stackloss")
