"""Language models from the C runtime: tokens a second, memory, and their kernels in Mesa.

python -m benchmarks.language [--only speed mesa] [--models 1B/Q4_0 ...] [--llama-bench PROGRAM]

It needs 30 GB in TMPDIR. The exit status is 1 while a goal is missed.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import clmlc
from benchmarks import seeded_gguf
from benchmarks.goals import Row, print_rows
from benchmarks.programs import built
from benchmarks.seeded_gguf import MIXTURES, SIZES, Size
from clmlc.debug.mesa.report import compile_for_adreno
from clmlc.debug.roofline import measure_ceilings
from clmlc.plan import Role
from clmlc.runtime.drivers import opencl_environment
from clmlc.runtime.module import internals

_MODELS = ("1B/Q4_0", "3B/Q4_0", "8B/Q4_0", "8B/Q4_K_M", "135M/Q4_K_M")
_CONTEXT, _PROMPT, _DEEP = 4224, 512, 4000
_LEAST_OF_PEER = {"1B/Q4_0": 0.8, "8B/Q4_0": 1}
_LEAST_OF_ARITHMETIC, _MOST_MEMORY = 0.25, 1.1
_WIDE = 2048
"""A narrower model is bound by its launches, and has no goal for arithmetic."""
_OTHER_SHAPES = [Size(896, 2, 14, 2, 4864), Size(1024, 2, 4, 1, 6912, 262144)]
"""Qwen's seven heads to a key, and Gemma's heads of 256 and its vocabulary."""


def _prepare(model: str, path: Path, target: str) -> float:
    """Returns the seconds that it took to compile and save."""
    size, mixture = model.split("/")
    seeded_gguf.write(path, SIZES[size], mixture)
    start = time.perf_counter()
    clmlc.compile(path, target, context=_CONTEXT).save(path.with_suffix(".clmlc"))
    return time.perf_counter() - start


def _peer_rates(program: str, path: Path) -> list[float]:
    """Of prefill, of decoding, and of decoding far into the context."""

    def rates(*flags: object) -> list[float]:
        command = [program, "-m", path, "-o", "json", "-r", 3, *flags]
        printed = subprocess.check_output(list(map(str, command)), stderr=subprocess.DEVNULL)
        return [statistics.median(test["samples_ts"]) for test in json.loads(printed)]

    return rates("-p", _PROMPT, "-n", 128) + rates("-p", 0, "-n", 128, "-d", _DEEP)


def _layer_weights(size: Size) -> int:
    keys = size.width // size.heads * size.key_heads
    return size.layers * size.width * (2 * size.width + 2 * keys + 3 * size.hidden)


def _rows_of(
    model: str, path: Path, own: dict, peer: list[float] | None, ceilings
) -> Iterator[Row]:
    module, size = clmlc.load(path.with_suffix(".clmlc")), SIZES[model.split("/")[0]]
    plan = internals(module).plan
    products = (step for step in plan.steps if "matmul" in step.ops)
    read = [plan.tensors[index] for index in {i for step in products for i in step.reads}]
    weights = sum(tensor.nbytes for tensor in read if tensor.role is Role.CONSTANT)
    launches = sum(any(n.startswith("layers.") for n in step.nodes) for step in plan.steps)

    def beside(number: int) -> str:
        return f" (llama.cpp {peer[number]:,.0f})" if peer else ""

    rate = own["decode_128"]
    text = f"decodes {rate:,.0f} tokens/s{beside(1)}, "
    text += f"{rate * weights / 1e9 / ceilings.gb_per_second:.0%} of the bandwidth, "
    text += f"in {launches / size.layers:.1f} launches a layer"
    yield text, not peer or rate >= _LEAST_OF_PEER.get(model, 0) * peer[1]
    text = f"{own['decode_128_after_4000']:,.0f}{beside(2)} after {_DEEP:,} tokens"
    yield f"{text}, and {own['sample_128']:,.0f} with top-k and top-p", True
    share = own["prefill_512"] * 2 * _layer_weights(size) / 1e9 / ceilings.gflops
    text = f"prefills {own['prefill_512']:,.0f} tokens/s{beside(0)}, {share:.0%} of the arithmetic"
    yield text, share >= _LEAST_OF_ARITHMETIC or size.width < _WIDE
    cache = sum(tensor.nbytes for tensor in module.state if tensor.name.startswith("cache"))
    ratio = (own["peak_device_bytes"] - cache) / path.stat().st_size
    text = f"holds {ratio:.3f} times its file of {path.stat().st_size / 1e6:,.0f} MB"
    yield f"{text}, and a cache of {cache / 1e6:,.0f} MB", ratio <= _MOST_MEMORY


def speed(models: list[str], target: str, llama_bench: str | None) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        program = built("generation", Path(folder))
        paths = [Path(folder, f"{number}.gguf") for number in range(len(models))]
        with ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("spawn")) as pool:
            seconds = list(pool.map(_prepare, models, paths, itertools.repeat(target)))
        ceilings = measure_ceilings()
        text = f"{ceilings.gb_per_second:,.0f} GB/s, {ceilings.gflops:,.0f} GFLOPS"
        yield f"Times are of {clmlc.workspace().device}: {text}", True
        for model, path, compiling in zip(models, paths, seconds, strict=True):
            command = [program, path.with_suffix(".clmlc"), "3"]
            own = json.loads(
                subprocess.check_output(command, env=opencl_environment() | os.environ)
            )
            yield (
                f"{model} compiles in {compiling:.0f} s, loads in {own['load_seconds']:.1f} s",
                True,
            )
            peer = _peer_rates(llama_bench, path) if llama_bench else None
            yield from (
                (f"  {text}", met) for text, met in _rows_of(model, path, own, peer, ceilings)
            )


def _templates(module: clmlc.Module) -> set[tuple[str, tuple[str, ...], str]]:
    """Of the layers. A generic kernel's ops depend on the textures around it."""
    steps = ((name, step) for name in module.entries for step in module.entry(name).steps)
    return {(name, s.nodes, s.template) for name, s in steps if s.template != "generic"}


def mesa(target: str) -> Iterator[Row]:
    """Of three layers of each model, which have all its kernels. Nothing executes."""
    sizes = [size._replace(layers=3) for size in (*SIZES.values(), *_OTHER_SHAPES)]
    with tempfile.TemporaryDirectory() as folder:
        for size, mixture in itertools.product(sizes, MIXTURES):
            seeded_gguf.write(
                path := Path(folder, "model.gguf"), size._replace(is_tied=True), mixture
            )
            timed = _templates(clmlc.compile(path, target, context=_CONTEXT))
            for gpu in ("660", "740", "830"):
                module = clmlc.compile(
                    path, f"opencl -device=adreno -model={gpu}", context=_CONTEXT
                )
                steps = (step for name in module.entries for step in module.entry(name).steps)
                kernels = list({step.launches[0].kernel: step for step in steps}.values())
                reports = compile_for_adreno(kernels, gpu)
                misfits = [
                    r.step for r in reports if r.spill_bytes or r.work_group > r.largest_work_group
                ]
                others = sorted(_templates(module) ^ timed)
                text = (
                    f"{len(misfits)} of {len(kernels)} kernels spill or pass their limit {misfits}"
                )
                text += f"; {len(others)} layers have other templates {others}"
                yield (
                    f"Width {size.width}, {mixture}, Adreno {gpu}: {text}",
                    not (misfits or others),
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=("speed", "mesa"), default=("speed", "mesa"))
    parser.add_argument("--models", nargs="+", choices=_MODELS, default=_MODELS)
    parser.add_argument("--target", default="opencl")
    parser.add_argument("--llama-bench", help="llama.cpp's program, to run on the same files")
    given = parser.parse_args()
    parts = {
        "speed": speed(given.models, given.target, given.llama_bench),
        "mesa": mesa(given.target),
    }
    print_rows(itertools.chain.from_iterable(map(parts.get, given.only)))


if __name__ == "__main__":
    main()
