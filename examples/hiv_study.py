"""The mutations of HIV-1 that raise its resistance to efavirenz.

Reads a tab-separated genotype-phenotype table of the Stanford HIV Drug Resistance Database (Rhee
et al. 2006), with the columns EFV and CompMutList. Compares forward selection by the marginal
effect test with selection by Wald p-values (FWD) and by minimum loss alone, over random splits into
190 training rows and a test set.
"""

import argparse
import re
import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from qrci import errors, qmet

TAUS, TRAINING_ROW_COUNT, STEP_COUNT = (0.5, 0.75), 190, 20
# The adaptive bootstrap refits every predictor in every resample, so it takes fewer steps.
ADAPTIVE_STEP_COUNT = 3
METHODS = {"QMET": "auto", "QMET, adaptive": "adaptive", "FWD": "wald"}
PLOT_OFFSETS = {"QMET": -0.24, "QMET, adaptive": -0.08, "FWD": 0.08, "Minimum loss": 0.24}


def parse_mutations(text):
    """Parse "K103NS, G190A" as 103N, 103S and 190A, keeping positions up to 240."""
    matches = re.findall(r"\b[A-Z](\d+)([A-Z]+)\b", text)
    return {
        f"{position}{acid}": 1
        for position, acids in matches
        for acid in acids
        if int(position) <= 240
    }


def read_stanford_table(path):
    """Return log10 fold resistance, and indicators of mutations with 10 or more occurrences."""
    table = pd.read_csv(path, sep="\t", usecols=["EFV", "CompMutList"], dtype={"EFV": float})
    table = table.dropna(subset="EFV")
    if (table["EFV"] <= 0).any():
        raise ValueError(f"EFV (fold resistance) must be positive; got {table['EFV'].min():g}")
    X = pd.DataFrame(
        [parse_mutations(text) for text in table["CompMutList"].fillna("")], table.index
    )
    return np.log10(table["EFV"]), X.fillna(0).loc[:, X.sum() >= 10]


def predict_by_minimum_loss(y, X, X_test, tau):
    """Subtract the marginal effect with minimum loss at each step, and yield test predictions."""
    effects = 0
    for _ in range(min(STEP_COUNT, (X.nunique() > 1).sum())):
        fits = qmet.marginal_fit(y, X, tau, se=False)
        fit = fits.loc[name := fits["loss"].idxmin()]
        y, X = y - fit["slope"] * X[name], X.drop(columns=name)
        effects = effects + fit["slope"] * X_test[name]
        yield fit["intercept"] + effects


def compute_loss(residuals, tau):
    return np.mean(residuals * (tau - (residuals < 0)))


def evaluate_split(y, X, seed):
    """Run each selection on one training set, and yield each step's p-value and test loss."""
    is_train = np.zeros(len(y), dtype=bool)
    is_train[np.random.default_rng(seed).choice(len(y), TRAINING_ROW_COUNT, replace=False)] = True
    for tau in TAUS:
        for label, method in METHODS.items():
            options = {"n_boot": 199, "rng": seed} if method != "wald" else {}
            step_count = ADAPTIVE_STEP_COUNT if method == "adaptive" else STEP_COUNT
            selection = qmet.forward_select(
                y[is_train], X[is_train], tau, n_steps=step_count, method=method, **options
            )
            for step, pvalue in selection.table["pvalue"].items():
                residuals = y[~is_train] - selection.predict(X[~is_train], steps=step)
                yield tau, label, step, pvalue, compute_loss(residuals, tau)
        predictions = predict_by_minimum_loss(y[is_train], X[is_train], X[~is_train], tau)
        for step, prediction in enumerate(predictions, 1):
            yield tau, "Minimum loss", step, np.nan, compute_loss(y[~is_train] - prediction, tau)


def plot_results(results):
    """Plot the median over splits, with error bars of one median absolute deviation."""
    figure, axes = plt.subplots(2, 2, figsize=(8, 5.5), sharex=True, layout="constrained")
    for (tau, label), rows in results.groupby(["tau", "method"], sort=False):
        for axis, column in zip(axes[:, TAUS.index(tau)], ["p-value", "Test loss"], strict=True):
            if rows[column].isna().all():
                continue
            values = rows.groupby("step")[column]
            deviation = values.agg(lambda v: (v - v.median()).abs().median())
            steps = deviation.index + PLOT_OFFSETS[label]
            axis.errorbar(steps, values.median(), deviation, fmt="o-", ms=3, lw=1, label=label)
            axis.set(ylabel=column, title=f"tau = {tau}", xticks=[1, 5, 10, 15, 20])
    for axis in axes[1]:
        axis.set(xlabel="Step", title="")
    axes[1, 0].legend(frameon=False)
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--splits", type=int, default=50)
    parser.add_argument("--figure", type=Path, default=Path("hiv_study.png"))
    args = parser.parse_args()
    try:
        y, X = read_stanford_table(args.table)
    except (OSError, ValueError) as error:
        parser.error(f"{args.table} must be tab-separated, with EFV and CompMutList: {error}")
    if not X.shape[1]:
        parser.error(f"In {len(y):,} isolates with an EFV value, no mutation occurs 10 times.")
    if args.splits and len(y) <= TRAINING_ROW_COUNT:
        parser.error(
            f"{len(y):,} isolates leave no test set after {TRAINING_ROW_COUNT} training rows. "
            "To run the selection on all isolates, pass --splits 0."
        )
    print(f"{len(y):,} isolates, {X.shape[1]} mutations")
    # Each selection prints its notes, and the "splits" column shows where one stopped early.
    warnings.simplefilter("ignore", errors.InferenceWarning)
    for tau in TAUS:
        print(qmet.forward_select(y, X, tau, max_steps=8))
    if not args.splits:
        return
    rows = [row for seed in range(args.splits) for row in evaluate_split(y, X, seed)]
    results = pd.DataFrame(rows, columns=["tau", "method", "step", "p-value", "Test loss"])
    by_step = results[results["step"].isin([1, 2, 3, 5, 10, 20])].groupby(["tau", "method", "step"])
    print(by_step.median().assign(splits=by_step.size()).round(4).to_string())
    plot_results(results).savefig(args.figure, dpi=110)


if __name__ == "__main__":
    main()
