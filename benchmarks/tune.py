"""Tunes networks for the device at hand, into benchmarks/records. Running it again goes on.

python -m benchmarks.tune resnet18 [...] [--seconds 120]
"""

import argparse

import clmlc
from benchmarks.names import NETWORKS
from benchmarks.networks import RECORDS, model_file
from clmlc.backends.opencl.tuning_records import append_records, read_records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("networks", nargs="+", choices=NETWORKS)
    parser.add_argument("--seconds", type=float, default=120)
    arguments = parser.parse_args()
    RECORDS.mkdir(exist_ok=True)
    for name in arguments.networks:
        path = RECORDS / f"{name}.jsonl"
        print(clmlc.tune(model_file(name), path, "opencl", seconds=arguments.seconds), flush=True)
        # Only the last record of each workload counts, so only that is kept in the repository.
        latest = {(r.workload, r.device, r.driver): r for r in read_records(path)}
        append_records(compact := path.with_suffix(".compact"), latest.values())
        compact.replace(path)


if __name__ == "__main__":
    main()
