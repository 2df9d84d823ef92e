"""The coverage of each confidence interval method, and of "boot" with its default options.

Writes the full tables and a figure to the output directory, and prints the tables of
docs/validation.md. The first six designs, and the comparison on them, follow Tarr (2009).
"""

import argparse
from pathlib import Path

import pandas as pd

from qrci import inference, simulation

TAUS = [0.1, 0.5, 0.9]
TEXTBOOK_DESIGNS = list(simulation.DESIGNS)[:6]
CLUSTERED_DESIGNS = ["clustered", "few_treated", "uneven_clusters"]
ROW_BOOTSTRAPS = [inference.Boot, inference.XY, inference.WXY, inference.PWY, inference.MCMB]
CLUSTER_BOOTSTRAPS = [inference.Boot, inference.XY, inference.WXY, inference.Cluster]


def get_all_methods(design):
    if design in CLUSTERED_DESIGNS:
        return [*(bootstrap(n_boot=200) for bootstrap in CLUSTER_BOOTSTRAPS), "nid", "ker"]
    return [
        *(bootstrap(n_boot=200) for bootstrap in ROW_BOOTSTRAPS),
        "iid",
        "nid",
        "ker",
        "riid",
        "rnid",
    ]


def run_studies(designs, get_methods, n, reps):
    return {
        name: simulation.coverage(name, get_methods(name), n, TAUS, reps=reps, rng=2009)
        for name in designs
    }


def concatenate_tables(studies):
    return pd.concat({name: study.table for name, study in studies.items()}, names=["design"])


def print_ranges(title, values, column, format_spec):
    """Print the minimum and maximum of ``values`` for each design and level of ``column``."""
    groups = values.groupby(["design", column], sort=False)
    ranges = groups.agg(lambda v: f"{v.min():{format_spec}}-{v.max():{format_spec}}")
    print(f"\n{title}\n{ranges.unstack(sort=False).to_string(na_rep='')}", flush=True)


def report_default(table):
    boot = table.xs("boot", level="method")
    print_ranges(
        "Coverage of boot, range over taus and coefficients", 100 * boot["coverage"], "n", ".1f"
    )
    ratios = (boot["length_median"] / table.xs("pwy", level="method")["length_median"]).dropna()
    print_ranges("Median length of boot relative to pwy", ratios, "n", ".2f")
    print(ratios.groupby(["design", "n"], sort=False).median().round(2).unstack().to_string())


def report_methods(table):
    slopes = table.drop("const", level="term")
    for n, rows in slopes.groupby("n"):
        print_ranges(
            f"Coverage at n = {n}, range over taus and slopes",
            100 * rows["coverage"],
            "method",
            ".0f",
        )
    lengths = slopes["length_median"].xs(200, level="n")
    ratios = lengths.unstack("method", sort=False).div(lengths.xs("boot", level="method"), axis=0)
    print("\nMedian length relative to boot, at n = 200")
    print(ratios.groupby("design", sort=False).median().round(2).to_string(na_rep=""))
    print(slopes.groupby(["method", "n"], sort=False)[["failures", "unbounded"]].sum().to_string())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--reps", type=int, default=1000)
    args = parser.parse_args()
    args.output_directory.mkdir(parents=True, exist_ok=True)

    def get_default_and_pwy(design):
        return ["boot", "pwy"] if design in TEXTBOOK_DESIGNS else ["boot"]

    default_table = concatenate_tables(
        run_studies(simulation.DESIGNS, get_default_and_pwy, [200, 1000], args.reps)
    )
    default_table.to_csv(args.output_directory / "default.csv")
    report_default(default_table)
    studies = run_studies(simulation.DESIGNS, get_all_methods, 200, args.reps)
    method_table = pd.concat(
        [
            concatenate_tables(studies),
            concatenate_tables(run_studies(TEXTBOOK_DESIGNS, get_all_methods, 50, args.reps)),
        ]
    )
    method_table.to_csv(args.output_directory / "methods.csv")
    report_methods(method_table)
    studies["logarithm"].plot().savefig(args.output_directory / "logarithm_coverage.png", dpi=110)


if __name__ == "__main__":
    main()
