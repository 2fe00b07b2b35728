"""What Mesa's Adreno compiler makes of the kernels of the networks. Nothing executes.

python -m benchmarks.adreno_code [--gpus 740 ...] [--networks resnet18 ...]
"""

import argparse
import statistics
import sys

import clmlc
from benchmarks.names import NETWORKS, TITLES
from benchmarks.networks import model_file
from clmlc.debug.mesa.report import GPUS, KernelReport, compile_for_adreno


def reports_of(name: str, gpu: str, precision: str) -> list[KernelReport]:
    target = f"opencl -device=adreno -model={gpu}"
    return compile_for_adreno(
        clmlc.compile(model_file(name), target, precision=precision).steps, gpu
    )


def misfits(reports: list[KernelReport]) -> list[str]:
    return [r.step for r in reports if r.spill_bytes or r.work_group > r.largest_work_group]


def row(title: str, reports: list[KernelReport]) -> str:
    products = (r for r in reports if r.template.startswith(("conv", "matmul", "attention")))
    shares = [r.multiply_add_share or 0 for r in products]
    return (
        f"| {title} | {len(reports)} | {len(misfits(reports))} | {min(r.waves for r in reports)} "
        f"| {statistics.median(shares):.0%} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gpus", nargs="+", choices=GPUS, default=["630", "660", "740", "830"])
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    arguments, failed = parser.parse_args(), []
    for gpu in arguments.gpus:
        for precision in ("float32", "float16"):
            print(f"\n| {gpu}, {precision} | kernels | spill or over | least waves | mad share |")
            pooled = []
            for name in arguments.networks:
                pooled += (reports := reports_of(name, gpu, precision))
                failed += [f"{name} on {gpu} in {precision}: {step}" for step in misfits(reports)]
                print(row(TITLES[name], reports), flush=True)
            print(row("All", pooled))
    if failed:
        sys.exit("These spill, or pass their work-group limit:\n" + "\n".join(failed))


if __name__ == "__main__":
    main()
