"""The command-line interface shared by the simulation studies."""

import argparse
import warnings

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

from qrci import errors


def run_replication(simulate, cell, seed):
    with warnings.catch_warnings(action="ignore", category=errors.InferenceWarning):
        return simulate(*cell, np.random.default_rng(seed))


def compute_percentages(runs):
    return 100 * runs.mean()


def main(description, studies, seed, caption, runs=1000, summarize=compute_percentages):
    """Print a table for each selected study.

    ``studies`` maps a name to a simulation function and its cells, which are argument tuples.
    """
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("studies", nargs="*", help=f"any of {', '.join(studies)}")
    parser.add_argument("--runs", type=int, default=runs)
    args = parser.parse_args()
    for name in args.studies or studies:
        (simulate, cells), rows = studies[name], {}
        for cell_index, cell in enumerate(cells):
            jobs = (
                delayed(run_replication)(simulate, cell, [seed, cell_index, i])
                for i in range(args.runs)
            )
            rows[cell] = summarize(pd.DataFrame(Parallel(-1)(jobs)))
        print(f"\n{name}, {caption}")
        print(pd.DataFrame(rows).T.round(2).to_string(), flush=True)
