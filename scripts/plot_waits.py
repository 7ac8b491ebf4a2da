#!/usr/bin/env python3
"""Draws lateness against CPU cost from the waits benchmark's results. Needs matplotlib.

    cargo run --release --manifest-path benches/peer/Cargo.toml -- latency \\
        | grep -v target > benches/results/waits.csv
    scripts/plot_waits.py benches/results/waits.csv docs/waits.svg
"""

import csv
import sys
from pathlib import Path

import matplotlib.pyplot as plt

WORK = "2 ms"
COLORS = {"gpu-futures": "C0", "cuda-async": "C1"}


def main(results: Path, picture: Path) -> None:
    rows = [row for row in csv.DictReader(results.read_text().splitlines()) if row["work"] == WORK]

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "gpu-futures"})
    figure, axes = plt.subplots(figsize=(7.5, 3.6), layout="constrained")
    for row, marker in zip(rows, "*p^svo<DPXh>d8"):
        color = COLORS.get(row["way"].split()[0], "C7")
        style = {"s": 220 if marker == "*" else 60, "marker": marker, "color": color}
        axes.scatter(float(row["cores"]), float(row["median_us"]), label=row["way"], alpha=0.8, **style)
    axes.set(xlabel="cores kept busy", ylabel="median lateness (µs)", yscale="log", xlim=(0, None))
    axes.set_title(f"Awaiting {WORK} of work on {rows[0]['device']}")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]))
