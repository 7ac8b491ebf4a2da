#!/usr/bin/env python3
"""Draws part of a recorded timeline. Needs matplotlib.

    cargo run --release --example pipeline -- FILE --timeline trace.json
    scripts/plot_timeline.py trace.json docs/pipeline.svg
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

SLICES = 64


def main(trace: Path, picture: Path) -> None:
    events = json.loads(trace.read_text())["traceEvents"]
    titles = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    slices = sorted((event for event in events if event["ph"] == "X"), key=lambda event: event["ts"])
    # From the middle, where the run has settled.
    slices = slices[len(slices) // 2 :][:SLICES]
    origin, tracks = slices[0]["ts"], sorted({event["tid"] for event in slices})

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "gpu-futures"})
    figure, axes = plt.subplots(figsize=(9, 2.8), layout="constrained")
    for name in sorted({event["name"] for event in slices}):
        named = [event for event in slices if event["name"] == name]
        axes.barh(
            [tracks.index(event["tid"]) for event in named],
            [event["dur"] / 1e3 for event in named],
            left=[(event["ts"] - origin) / 1e3 for event in named],
            height=0.6,
            label=name,
        )
    axes.set_yticks(range(len(tracks)), [titles[track] for track in tracks])
    axes.set_xlabel("milliseconds")
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]))
