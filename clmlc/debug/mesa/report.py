"""Reads registers, waves and the hot loop out of the log of Mesa's compiler."""

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path

from attrs import field, frozen

from clmlc.debug.mesa import driver, probe
from clmlc.errors import Error, OptionError, unknown
from clmlc.plan import KernelStep, Step
from clmlc.runtime.local.programs import BUILD_OPTIONS

GPUS = ("630", "660", "740", "750", "830")
_MULTIPLY_ADD = re.compile(r"\bmad\.f(?:16|32)\b")


@frozen
class KernelReport:
    step: str
    template: str
    registers: int
    """Full vec4 registers for each item."""
    spill_bytes: int
    waves: int
    double_waves: bool
    """Whether a wave has 128 items instead of 64."""
    work_group: int
    largest_work_group: int
    multiply_add_share: float | None
    """Of the issue slots in the innermost loop with the most multiply-adds; None without one."""
    assembly: str = field(repr=False)


def compile_for_adreno(steps: Sequence[Step], gpu: str) -> list[KernelReport]:
    if gpu not in GPUS:
        raise OptionError(unknown("Adreno for Mesa's compiler", gpu, GPUS))
    kernels = [step for step in steps if isinstance(step, KernelStep)]
    sources = {step.kernel: step.source for step in kernels}
    request = {"kernels": list(sources.items()), "options": BUILD_OPTIONS.decode()}
    result = driver.run_python(gpu, Path(probe.__file__), json.dumps(request))
    if result.returncode:
        raise Error(
            f"Mesa's compiler failed: {result.stderr.strip()[-600:]}\n"
            f"Delete {driver.mesa_root()} and run `clmlc adreno-setup` again."
        )
    logs = result.stderr.replace("MESA: info: ", "").split(probe.MARKER)[1:]
    answers = dict(zip(sources, zip(json.loads(result.stdout), logs, strict=True), strict=True))
    return [_report(step, *answers[step.kernel]) for step in kernels]


def multiply_add_share(assembly: str) -> float | None:
    lines = [line for line in assembly.splitlines() if line and line[0] not in ";@"]
    labels = {line[:-1]: n for n, line in enumerate(lines) if re.fullmatch(r"l\d+:", line)}
    jumps = ((re.search(r"#(l\d+)$", line), n) for n, line in enumerate(lines))
    ends = {labels[jump[1]]: n for jump, n in jumps if jump and labels.get(jump[1], n) < n}
    shares = []
    for start, end in ends.items():
        if not any(start < other <= end for other in ends):
            body = [line for line in lines[start : end + 1] if not line.endswith(":")]
            useful = sum(_repeats(line) for line in body if _MULTIPLY_ADD.search(line))
            idle = sum(int(nops) for line in body for nops in re.findall(r"\(nop(\d)\)", line))
            shares.append((useful, useful / (sum(map(_repeats, body)) + idle)))
    useful, share = max(shares, default=(0, 0))
    return share if useful else None


def _repeats(instruction: str) -> int:
    return 1 + sum(map(int, re.findall(r"\(rpt(\d)\)", instruction)))


def _report(step: KernelStep, limits: list[int], log: str) -> KernelReport:
    # Mesa compiles a general variant, then the one for launches without offsets, which we make.
    assembly = log.rpartition("Native code for")[2].partition("\n")[2].strip()

    def figure(word: str) -> int:
        found = re.search(rf"(\d+) {word}\b", assembly.rpartition("; CL: inputs")[2])
        if found is None:
            raise Error(
                f"This Mesa's log has no {word!r}. Run `clmlc adreno-setup` for a known one."
            )
        return int(found[1])

    return KernelReport(
        step.name,
        step.template,
        figure("full"),
        limits[1],
        figure("max_waves"),
        bool(figure("double_threadsize")),
        math.prod(step.local_size),
        limits[0],
        multiply_add_share(assembly),
        assembly,
    )
