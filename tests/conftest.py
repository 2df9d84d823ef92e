import os

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from hypothesis import settings

from qrci import QuantReg, datasets

# The two xdist workers inherit this. Their idle BLAS threads would busy-wait and compete for CPUs.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
matplotlib.use("agg")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture
def engel_model():
    """The unfitted model of food expenditure on income."""
    return QuantReg.from_formula("foodexp ~ income", datasets.load_engel())


@pytest.fixture
def mixed_dtype_frame():
    """A data frame with float, integer, string and boolean columns."""
    rng, n = np.random.default_rng(0), 200
    x, z = rng.uniform(1, 5, n), rng.normal(size=n)
    columns = {"x": x, "z": z, "k": rng.integers(1, 6, n), "g": rng.choice(list("abc"), n)}
    return pd.DataFrame(columns).assign(y=2 * x + z + rng.normal(size=n), a=x > 3, b=z > 0)


@pytest.fixture
def wages():
    """A data frame with a categorical column, missing values, weights and clusters."""
    rng, n = np.random.default_rng(0), 900
    data = pd.DataFrame(
        {
            "school": rng.integers(8, 19, n),
            "age": rng.uniform(20, 60, n),
            "region": rng.choice(["north", "south", "west"], n),
            "firm": rng.integers(0, 60, n),
            "w": rng.uniform(0.5, 2, n),
        }
    )
    noise = data.school / 20 * rng.normal(size=n)
    data["wage"] = 1 + 0.1 * data.school + 0.01 * data.age + 0.5 * (data.region == "west") + noise
    data.loc[::50, "age"] = np.nan
    return data
