"""The speed of packed weights: against the bandwidth, against halves, and in Mesa's compiler.

python -m benchmarks.packed [--only matvec rows networks mesa] [--networks ...] [--targets ...]
"""

import argparse
import itertools
import multiprocessing
import os
import re
import statistics
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import clmlc
from benchmarks.goals import Row, print_rows
from benchmarks.names import NETWORKS, TITLES
from benchmarks.networks import inputs_of, model_file
from clmlc import ir
from clmlc.debug.mesa.report import compile_for_adreno
from clmlc.debug.roofline import measure_ceilings
from clmlc.graph import Node, constant
from clmlc.graph.quantized import grid_of
from clmlc.ops.matmul import matmul
from clmlc.ops.quantization import dequantize_blocks
from clmlc.plan import Role
from clmlc.testing import assert_close

_TARGETS = ("opencl", "opencl -device=adreno")
_HALF = "float16_acc32"
_LEAST_BANDWIDTH, _MOST_INSTRUCTIONS = 0.7, 5
_MOST_TIME = 1.02
"""Two copies of one module differ by about so much."""
_WIDTH, _HIDDEN, _PAIRS = 4096, 14336, 8
_MANY_ROWS = [(512, 2048, 2048), (512, 2048, 8192), (512, 4096, 4096), (512, _WIDTH, _HIDDEN)]
# Bits, the block or 0 for a whole output's, and whether there are zero points.
_FORMS = {
    "int8": (8, 0, False),
    "int4": (4, 32, False),
    "int4 with zero points": (4, 32, True),
    "int8 in blocks": (8, 32, True),
}
_ROUNDS, _ROUND_MS = 5, 20


def seeded_weight(depth: int, outputs: int, form: str | None, seed: int = 0) -> Node:
    """It keeps the size of what it multiplies. Without a form it is floats."""
    random, shape = np.random.default_rng(seed), (depth, outputs)
    if form is None:
        return ir.const(random.standard_normal(shape, np.float32) / np.float32(depth**0.5))
    bits, block, has_zeros = _FORMS[form]
    blocks, middle = (block or depth, 1), 2 ** (bits - 1)
    grid, step = grid_of(shape, blocks), (3 / depth) ** 0.5 / middle
    codes = random.integers(1, 2**bits, shape, np.uint8)
    scales = (random.uniform(0.8, 1.2, grid) * step).astype(np.float16).astype(np.float32)
    zeros = random.integers(middle - has_zeros, middle + has_zeros + 1, grid, np.uint8)
    return dequantize_blocks(constant(codes), constant(scales), constant(zeros), blocks)


def product(rows: int, depth: int, outputs: int, form: str | None) -> ir.Function:
    x = ir.var("x", (rows, depth))
    return ir.Function([x], matmul(x, seeded_weight(depth, outputs, form)))


def _event_microseconds(module: clmlc.Module, inputs: dict[str, np.ndarray]) -> list[float]:
    runs = [[row.milliseconds * 1e3 for row in module.profile(inputs)] for _ in range(2 * _ROUNDS)]
    return [statistics.median(times) for times in zip(*runs[1:], strict=True)]


def matvec(targets: list[str]) -> Iterator[Row]:
    """One row through a chain of distinct matrices, which take 0.5 GB together."""
    y = x = ir.var("x", (1, _WIDTH))
    shapes = [(_WIDTH, _HIDDEN), (_HIDDEN, _WIDTH)]
    for seed, shape in enumerate(shapes * _PAIRS):
        y = matmul(y, seeded_weight(*shape, "int4", seed))
    function = ir.Function([x], y)
    inputs = {"x": np.random.default_rng(0).standard_normal(x.shape, np.float32)}
    ceiling, expected = measure_ceilings().gb_per_second, ir.interpret(function, inputs)["output"]
    for target in targets:
        module = clmlc.compile(function, target)
        assert_close(module.run(inputs)["output"], expected, 1e-4)
        size = sum(t.nbytes for t in module.tensors if t.role is Role.CONSTANT) / (2 * _PAIRS)
        times = _event_microseconds(module, inputs)
        for first, (depth, outputs) in enumerate(shapes):
            microseconds = statistics.median(times[first::2])
            share = size / microseconds / 1e3 / ceiling
            text = f"{microseconds:.1f} µs, {share:.1%} of {ceiling:.0f} GB/s"
            # An Adreno's defaults are for 6 compute units.
            is_met = share >= _LEAST_BANDWIDTH or "adreno" in target
            yield f"{target}, {depth} inputs, {outputs} outputs: {text}", is_met


def _inputs(case: str | tuple[int, ...]) -> dict[str, np.ndarray]:
    if isinstance(case, str):
        return inputs_of(case)
    return {"x": np.random.default_rng(0).standard_normal(case[:2], np.float32)}


def _build(target: str, case: str | tuple[int, ...], weights: str | None, path: Path) -> None:
    """Also fills the cache of programs."""
    if isinstance(case, str):
        module = clmlc.compile(model_file(case), target, precision=_HALF, weights=weights)
    else:
        module = clmlc.compile(product(*case, weights), target, precision=_HALF)
    module.run(_inputs(case))
    module.save(path)


def _times(case: str | tuple[int, ...], files: list[Path]) -> list[float]:
    """In ms, by turns: of a network from host to host, and of a product by its events."""
    inputs, modules = _inputs(case), list(map(clmlc.load, files))
    if not isinstance(case, str):
        return [sum(_event_microseconds(module, inputs)) / 1e3 for module in modules]
    runs = max(round(_ROUND_MS / modules[0].benchmark(inputs, 3).median_ms), 3)
    rounds = [[m.benchmark(inputs, runs).median_ms for m in modules] for _ in range(_ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def against_halves(cases: list, targets: list[str]) -> Iterator[Row]:
    """Each case is timed in a process of its own."""
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["benchmarks.networks"])
    with tempfile.TemporaryDirectory() as folder:
        files = {
            pair: {
                weights: Path(folder, f"{n}{weights}.clmlc") for weights in (None, "int8", "int4")
            }
            for n, pair in enumerate(itertools.product(targets, cases))
        }
        with ProcessPoolExecutor(os.cpu_count(), processes) as pool:
            list(pool.map(model_file, [case for case in cases if isinstance(case, str)]))
            jobs = [(*pair, *file) for pair, own in files.items() for file in own.items()]
            list(pool.map(_build, *zip(*jobs, strict=True)))
        for (target, case), own in files.items():
            with ProcessPoolExecutor(1, processes) as alone:
                half, *packed = alone.submit(_times, case, list(own.values())).result()
            int8, int4 = (time / half for time in packed)
            text = f"half {half:.3f} ms, int8 {int8:.2f} of that, int4 {int4:.2f}"
            yield f"{target}, {TITLES.get(case, case)}: {text}", max(int8, int4) <= _MOST_TIME


def instructions_a_weight(source: str, multiply_add_share: float) -> float:
    """Idle slots count. Some multiply-adds are not a weight's, but scale the sums of a block."""
    weights, blocks = (len(re.findall(rf"{sums}\w+ \+=", source)) for sums in ("block", "sum"))
    return (weights + blocks) / weights / multiply_add_share


def mesa(networks: list[str]) -> Iterator[Row]:
    """Nothing executes."""
    shapes = [(1, _WIDTH, _HIDDEN), (1, _HIDDEN, _WIDTH), (1, 576, 1536), (1, 1001, 999)]
    shapes += [(rows, 2048, 2048) for rows in (2, 4, 8, 512)]
    for gpu, precision in itertools.product(("630", "660", "740", "830"), ("float32", "float16")):
        target = f"opencl -device=adreno -model={gpu}"
        cases = list(itertools.product(shapes, _FORMS))
        modules = (
            clmlc.compile(product(*s, form), target, precision=precision) for s, form in cases
        )
        steps = [module.steps[0] for module in modules]
        for name, weights in itertools.product(networks, ("int8", "int4")):
            steps += clmlc.compile(
                model_file(name), target, precision=precision, weights=weights
            ).steps
        reports = compile_for_adreno(steps, gpu)
        misfits = [r.step for r in reports if r.spill_bytes or r.work_group > r.largest_work_group]
        counts = [
            instructions_a_weight(step.source, report.multiply_add_share)
            for ((rows, *_), _), step, report in zip(cases, steps, reports, strict=False)
            if rows == 1
        ]
        text = f"{len(misfits)} of {len(steps)} spill or pass their group's limit {misfits}"
        text += f"; one row takes {min(counts):.1f} to {max(counts):.1f} instructions a weight"
        yield (
            f"Adreno {gpu}, {precision}: {text}",
            not misfits and max(counts) <= _MOST_INSTRUCTIONS,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=("matvec", "rows", "networks", "mesa"))
    parser.add_argument("--networks", nargs="*", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--targets", nargs="+", default=list(_TARGETS))
    arguments = parser.parse_args()
    parts = {
        "matvec": matvec(arguments.targets),
        "rows": against_halves(_MANY_ROWS, arguments.targets),
        "networks": against_halves(arguments.networks, arguments.targets),
        "mesa": mesa(arguments.networks),
    }
    print(f"Times are of {clmlc.workspace().device}")
    print_rows(row for part in arguments.only or parts for row in parts[part])


if __name__ == "__main__":
    main()
