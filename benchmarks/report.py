"""Prints the benchmark's tables and draws its chart.

python -m benchmarks.report build/benchmark/results.json
"""

import json
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from benchmarks import goals
from benchmarks.names import (
    ADRENO_DEFAULTS,
    CNNS,
    CUDNN,
    CUDNN_HALF,
    DEVICE_DEFAULTS,
    TITLES,
    TUNED,
)

_COLOURS = {
    TUNED: "#0b5394",
    DEVICE_DEFAULTS: "#5b9bd5",
    ADRENO_DEFAULTS: "#bcd6ee",
    CUDNN: "#76b900",
    "tinygrad": "#a6a6a6",
}


def publish(results: dict[str, Any], folder: Path) -> None:
    text = "\n\n".join(_tables(results))
    print(text)
    (folder / "tables.md").write_text(text + "\n")
    _draw(results, folder / "benchmark.svg")


def _tables(results: dict[str, Any]) -> list[str]:
    networks, ceilings = results["networks"], results["ceilings"]
    engines = list(dict.fromkeys(e for network in networks.values() for e in network["rows"]))

    def table(title: str, cell: Callable[[dict[str, Any], dict[str, Any]], str]) -> str:
        lines = [[title, *engines], ["---"] * (len(engines) + 1)]
        for name, network in networks.items():
            rows = network["rows"]
            lines.append(
                [TITLES[name], *(cell(rows[e], network) if e in rows else "" for e in engines)]
            )
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)

    def share_of_ceiling(row: dict[str, Any], network: dict[str, Any]) -> str:
        work = network["work"]
        if not work or not row["ms"]:
            return ""
        floor = max(work["flops"] / ceilings["gflops"], work["bytes"] / ceilings["gb_per_second"])
        return f"{floor / 1e6 / row['ms']:.1%}"

    return [
        f"{results['device']}, driver {results['driver']}. Ceilings: "
        f"{ceilings['gflops'] / 1e3:.2f} TFLOPS, {ceilings['gb_per_second'] / 1e3:.2f} TB/s.",
        table("Milliseconds", lambda row, _: f"{row['ms']:.2f}" if row["ms"] else "WRONG"),
        _ratios(networks, engines),
        *(["cuDNN's half uses tensor cores, which OpenCL cannot reach."] * (CUDNN_HALF in engines)),
        *(goal.table() for goal in goals.of(results)),
        table("Launches", lambda row, _: str(row["launches"] or "")),
        table(
            "Device memory, MB", lambda row, _: f"{row['bytes'] / 1e6:.0f}" if row["bytes"] else ""
        ),
        table("Share of the ceiling", share_of_ceiling),
    ]


def _ratios(networks: dict[str, Any], engines: list[str]) -> str:
    base = TUNED if TUNED in engines else DEVICE_DEFAULTS
    times = [
        {e: row["ms"] for e, row in networks[n]["rows"].items()} for n in CNNS if n in networks
    ]
    lines = [f'| Time against "{base}" | Geometric mean | Networks |', "|---|---|---|"]
    for engine in engines:
        if ratios := [ms[engine] / ms[base] for ms in times if ms.get(engine) and ms.get(base)]:
            lines.append(f"| {engine} | {statistics.geometric_mean(ratios):.2f} | {len(ratios)} |")
    return "\n".join(lines)


def _draw(results: dict[str, Any], path: Path) -> None:
    names = [name for name in CNNS if name in results["networks"]]
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    ran = {engine for name in names for engine in results["networks"][name]["rows"]}
    colours = {engine: colour for engine, colour in _COLOURS.items() if engine in ran}
    axes, width = figure.subplots(), 0.88 / max(len(colours), 1)
    for slot, (engine, colour) in enumerate(colours.items()):
        times = [results["networks"][name]["rows"].get(engine, {}).get("ms") or 0 for name in names]
        places = [n + (slot - (len(colours) - 1) / 2) * width for n in range(len(names))]
        bars = axes.bar(places, times, width, label=engine, color=colour)
        axes.bar_label(
            bars, [f"{ms:.2g}" if ms < 10 else f"{ms:.0f}" for ms in times], fontsize=6.5
        )
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_xticks(range(len(names)), [TITLES[name] for name in names], fontsize=8.5)
    axes.set_ylabel("ms, host to host (lower is better)")
    axes.set_title(f"{results['device']}, float32, batch 1. Not an Adreno.", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(_COLOURS), frameon=False, fontsize=8.5)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "clmlc"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    publish(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[1]).parent)
