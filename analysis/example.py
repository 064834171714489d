"""A start for your own analysis: python example.py results/NAME [MORE...]"""

import sys

import pandas as pd

from scalesweep.analysis import effects, load, predict, scaling


def main(folders: list[str]) -> None:
    summary = load(*folders)
    measured = summary[summary["status"] == "ok"]
    columns = ["gpus", "batch_per_gpu", "workers", "precision", "samples_per_s", "bottleneck", "epoch_s"]
    print("Fastest points", measured.nlargest(5, "samples_per_s")[columns].to_string(index=False), sep="\n")
    print("\nBest samples/s", measured.pivot_table("samples_per_s", "workers", "precision", aggfunc="max"), sep="\n")
    print("\nEach axis's effect", effects(summary).to_string(index=False), sep="\n")

    series = scaling(summary)
    fastest = series[series["series"] == series.sort_values("samples_per_s")["series"].iloc[-1]].drop_duplicates("gpus")
    print("\nScaling", fastest[["series", "gpus", "speedup", "efficiency"]].to_string(index=False), sep="\n")
    print("\nPredicted, not measured", predict(fastest, gpus=[2 * fastest["gpus"].max()]), sep="\n")

    # The files are plain Parquet.
    steps = pd.read_parquet(f"{folders[0]}/steps.parquet")
    spread = steps[steps["measured"]].groupby("point")["step_ms"].describe(percentiles=[0.5, 0.99])
    print("\nStep times in ms", spread.head(), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
