"""Survey samples for the tests: a public one, and a simulated one with two PSUs in each stratum."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.linalg import hadamard

from qrci import SurveyDesign

STRATUM_COUNT = 15
REPLICATE_NAMES = [f"w{r}" for r in range(16)]
STRATIFIED = SurveyDesign(weights="w", strata="stratum", psu="psu")
HALF_SAMPLES = SurveyDesign(weights="w", replicate_weights=REPLICATE_NAMES, method="brr")


def load_schools():
    """Return the schools, with a PSU for each 5 consecutive schools of a stratum."""
    schools = pd.read_csv(Path(__file__).parent / "data" / "api_schools.csv")
    return schools.assign(psu=schools.groupby("stype").cumcount() // 5)


def create_school_multipliers(method):
    """Return multipliers of shape (200, R). Consecutive schools form pairs."""
    rows, signs = np.arange(200), hadamard(128)
    half_samples = signs[1 + rows // 2] * (2 * (rows % 2) - 1)[:, None]
    return {
        "brr": 1 + half_samples,
        "fay": 1 + 0.7 * half_samples,
        "sdr": 1 + (signs[1 + rows % 126] - signs[2 + rows % 126]) / 8**0.5,
        "bootstrap": 1 + half_samples[:, 7:57],
        "jackknife": (1 - np.eye(4))[rows % 4] * 4 / 3,
    }[method]


def make_survey_frame(psu_size=20, seed=0):
    """Return a sample with its half-sample weights. The PSU labels repeat across the strata."""
    rng = np.random.default_rng(seed)
    units = np.repeat(np.arange(2 * STRATUM_COUNT), psu_size)
    x, noise = rng.normal(size=(2, len(units))) + rng.normal(size=(2, len(units)))[:, units] / 2
    frame = pd.DataFrame({"x": x, "y": x + noise, "stratum": units // 2, "psu": units % 2})
    frame["z"], frame["w"] = rng.normal(size=len(units)), rng.uniform(50, 150, len(units))
    frame["g"] = rng.choice(list("ab"), len(units))
    multipliers = 1 + hadamard(16)[1 + units // 2] * (2 * (units % 2) - 1)[:, None]
    return frame.join(pd.DataFrame(multipliers * frame[["w"]].to_numpy(), columns=REPLICATE_NAMES))
