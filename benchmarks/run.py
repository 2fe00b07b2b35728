"""Times every engine on every network, in one run on one device.

python -m benchmarks.run [--networks resnet18 ...] [--engines clmlc tinygrad] [--output FOLDER]
"""

import argparse
import json
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from attrs import asdict

import clmlc
from benchmarks import goals, report
from benchmarks.engines import ENGINES, reference
from benchmarks.names import HALVES, NETWORKS
from benchmarks.networks import model_file
from benchmarks.work import work_of
from clmlc.debug.roofline import measure_ceilings
from clmlc.testing import relative_error

_TOLERANCE, _HALF_TOLERANCE = 1e-3, 0.1
_PASSES = 3


def _prepare_network(name: str) -> tuple[np.ndarray, dict[str, int] | None]:
    model_file(name)
    expected = reference(name)
    if relative_error(reference(name, seed=1), expected) < 10 * _TOLERANCE:
        raise RuntimeError(f"The output of {name} hardly depends on its input.")
    return expected, work_of(name)


def _serve(name: str, engine: str, expected: np.ndarray, parent: Connection) -> None:
    """Gets ready beside the other engines, then times its rows whenever it is their turn."""
    rows = list(ENGINES[engine](name))
    errors = [relative_error(row.run(), expected) for row in rows]
    print(f"{engine} is ready for {name}", file=sys.stderr)
    parent.send(
        [
            {"engine": r.engine, "error": e, "launches": r.launches, "bytes": r.device_bytes}
            for r, e in zip(rows, errors, strict=True)
        ]
    )
    while parent.recv():
        parent.send([row.milliseconds() for row in rows])


def measure(networks: list[str], engines: list[str], wait: float) -> dict[str, Any]:
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "2"
    processes = multiprocessing.get_context("spawn")
    print("Exporting the networks", file=sys.stderr)
    with ProcessPoolExecutor(min(len(networks), os.cpu_count() or 1), processes) as pool:
        prepared = dict(zip(networks, pool.map(_prepare_network, networks), strict=True))
    servers, started = [], {}
    for name in networks:
        for engine in engines:
            ours, theirs = processes.Pipe()
            arguments = (name, engine, prepared[name][0], theirs)
            started[name, engine] = processes.Process(target=_serve, args=arguments, daemon=True)
            started[name, engine].start()
            theirs.close()
            servers.append((name, engine, ours))
    ready, failed, deadline = [], [], time.monotonic() + wait
    for name, engine, pipe in servers:
        try:
            if not pipe.poll(max(deadline - time.monotonic(), 0)):
                raise EOFError
            ready.append((name, pipe, pipe.recv()))
        except EOFError:
            failed.append(f"{engine} on {name}")
            started[name, engine].kill()
    for number in range(_PASSES):
        print(f"Timing, pass {number + 1} of {_PASSES}", file=sys.stderr)
        for _, pipe, rows in ready:
            pipe.send(True)
            for row, milliseconds in zip(rows, pipe.recv(), strict=True):
                row.setdefault("passes", []).append(round(milliseconds, 4))
    results = {name: {"work": prepared[name][1], "rows": {}} for name in networks}
    for name, pipe, rows in ready:
        pipe.send(False)
        for row in rows:
            is_right = row["error"] < (_HALF_TOLERANCE if row["engine"] in HALVES else _TOLERANCE)
            row["ms"] = float(np.median(row["passes"])) if is_right else None
            results[name]["rows"][row.pop("engine")] = row
    device = clmlc.workspace().device
    return {
        "device": str(device),
        "driver": device.driver,
        "ceilings": asdict(measure_ceilings()),
        "networks": results,
        "failed": failed,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--output", type=Path, default=Path("build/benchmark"))
    parser.add_argument("--wait", type=float, default=1800, help="seconds for engines to get ready")
    arguments = parser.parse_args()
    results = measure(arguments.networks, arguments.engines, arguments.wait)
    arguments.output.mkdir(parents=True, exist_ok=True)
    (arguments.output / "results.json").write_text(json.dumps(results, indent=1))
    report.publish(results, arguments.output)
    rows = [row for network in results["networks"].values() for row in network["rows"].values()]
    if any(row["ms"] is None for row in rows):
        sys.exit("An engine gave a wrong result.")
    if results["failed"]:
        sys.exit(f"These failed, or were not ready in time: {', '.join(results['failed'])}")
    if missed := [goal.title for goal in goals.of(results) if not goal.is_met]:
        sys.exit(f"These goals are missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
