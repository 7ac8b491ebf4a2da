#!/usr/bin/env python3
"""Draws lateness against CPU cost from the waits benchmark's results. Needs matplotlib.

    cargo bench --bench waits -- latency | grep -v target > benches/results/waits.csv
    scripts/plot_waits.py benches/results/waits.csv docs/waits.svg
"""

import csv
import sys
from pathlib import Path

import matplotlib.pyplot as plt

WORK = "2 ms"


def main(results: Path, picture: Path) -> None:
    rows = [row for row in csv.DictReader(results.read_text().splitlines()) if row["work"] == WORK]
    device = rows[0]["device"]
    where = "a model device (no GPU)" if device == "model" else device

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "gpu-futures"})
    figure, axes = plt.subplots(figsize=(7.5, 3.6), layout="constrained")
    for row, marker in zip(rows, "*^svoDPXh"):
        ours = row["way"].startswith("gpu-futures")
        style = {"s": 220 if marker == "*" else 60, "marker": marker, "color": "C0" if ours else "C7"}
        axes.scatter(float(row["cores"]), float(row["median_us"]), label=row["way"], alpha=0.8, **style)
    axes.set(xlabel="cores kept busy", ylabel="median lateness (µs)", yscale="log", xlim=(0, None))
    axes.set_title(f"Awaiting {WORK} of work on {where}")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]))
