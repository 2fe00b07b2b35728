"""`clmlc.doctor`: the devices, the choice among them, CLML, and what to do about each problem."""

import os
import platform
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib import metadata
from typing import Any

import numpy as np
from attrs import asdict, frozen

from clmlc import ir
from clmlc.backends.opencl.templates import ESSENTIAL_TEMPLATES
from clmlc.compiler.compile import compile
from clmlc.compiler.options import DEFAULT_TARGET
from clmlc.debug.clml_check import TOLERANCES, check_forms
from clmlc.debug.self_test import Check, check_templates
from clmlc.errors import Error
from clmlc.runtime.device import Device
from clmlc.runtime.local.devices import broken_drivers, list_devices
from clmlc.runtime.quirks import why_no_arena
from clmlc.runtime.selection import choose_device
from clmlc.text import finite_or_none, printable, text_table, wrap
from clmlc.version import VERSION

_PACKAGES = ("numpy", "pyopencl", "onnx", "onnxruntime", "ai-edge-litert", "torch")
_SETTINGS = ("CLML", "OCL_ICD_")


@frozen
class Diagnosis:
    ok: bool
    """Whether there is no problem. The object itself is true if so."""
    versions: dict[str, str]
    environment: dict[str, str]
    devices: tuple[dict[str, Any], ...]
    """Best first, so a position is an index for `device=`. One in the C runtime comes last."""
    chosen: int | None
    why: str
    clml: str
    notes: tuple[str, ...]
    problems: tuple[str, ...]
    """Each with its remedy."""
    checks: tuple[Check, ...]

    def __bool__(self) -> bool:
        return self.ok

    def as_dict(self) -> dict[str, Any]:
        return asdict(self, value_serializer=lambda _, __, value: finite_or_none(value))

    def __str__(self) -> str:
        lines = [wrap(", ".join(f"{name} {version}" for name, version in self.versions.items()))]
        lines += [printable(f"{name}={value}") for name, value in self.environment.items()]
        for index, device in enumerate(self.devices):
            lines += ["", *_describe(index, device, index == self.chosen)]
        if self.chosen is not None:
            lines += ["", wrap(f"Device {self.chosen} is chosen: {self.why}.")]
        lines += [wrap(text) for text in (*self.notes, self.clml and f"CLML: {self.clml}") if text]
        if self.checks:
            passed = sum(not check.problem for check in self.checks)
            lines += ["", _table(self.checks), f"{passed} of {len(self.checks)} checks passed."]
        for problem in self.problems:
            lines += ["", *map(wrap, f"Problem: {problem}".splitlines())]
        return "\n".join(lines if self.problems else [*lines, "", "No problem found."])


def doctor(device: str | int | None = None, *, self_test: bool = False) -> Diagnosis:
    """Examines the set-up. What is wrong is reported, not raised.

    Args:
        self_test: also runs every kernel template and CLML op there, and integer arithmetic.
    """
    return diagnose(device, self_test, lambda _: None)


def diagnose(request: str | int | None, self_test: bool, tell: Callable[[str], None]) -> Diagnosis:
    devices, chosen, clml, why_pooled = list(list_devices()), None, "", ""
    problems: list[str] = []
    checks: list[Check] = []
    try:
        chosen = choose_device(request)
        devices += [chosen] * (chosen not in devices)
        tell("Running a kernel")
        problems += _smoke_test(request)
        why_pooled = why_no_arena(chosen, with_images=True) or _refusal_of_arena(request)
        clml, has_clml = _clml_state(request)
        for check in _self_test(request, chosen, has_clml) if self_test else ():
            checks.append(check)
            tell(f"Check {len(checks)}: {check.name}, {check.precision}")
    except Error as error:
        problems.append(str(error))
    problems += _remedies(checks)
    return Diagnosis(
        not problems,
        _versions(),
        {name: value for name, value in sorted(os.environ.items()) if name.startswith(_SETTINGS)},
        tuple(map(_facts, devices)),
        devices.index(chosen) if chosen else None,
        _why(request, chosen) if chosen else "",
        clml,
        tuple(_notes(chosen, why_pooled)) if chosen else (),
        tuple(problems),
        tuple(checks),
    )


def _smoke_test(request: str | int | None) -> list[str]:
    x, values = ir.var("x", shape=(5,)), np.arange(5, dtype=np.float32)
    module = compile(ir.Function([x], x * 2 + 1), f"{DEFAULT_TARGET} -textures=0", device=request)
    if np.array_equal(module(values), values * 2 + 1):
        return []
    return [
        "The simplest kernel gives a wrong answer. Update the driver, or choose another device."
    ]


def _refusal_of_arena(request: str | int | None) -> str:
    x = ir.var("x", shape=(1, 4, 5, 5))
    pooled_twice = ir.nn.avg_pool2d(ir.nn.max_pool2d(x, 2), 2)
    module = compile(
        ir.Function([x], pooled_twice), f"{DEFAULT_TARGET} -textures=1", device=request
    )
    foretold = module.peak_memory
    module(np.zeros(x.shape, np.float32))
    return "" if module.peak_memory == foretold else "its driver refused one"


def _clml_state(request: str | int | None) -> tuple[str, bool]:
    verdict = next(check_forms("float32", None if request is None else str(request)))
    if not verdict.ran_on:
        return verdict.problem.partition("kernels: ")[2] or verdict.problem, False
    return f"{verdict.ran_on.rpartition(', with ')[2]}. {verdict.problem or 'It works.'}", True


def _self_test(request: str | int | None, device: Device, has_clml: bool) -> Iterator[Check]:
    yield from check_templates(request, device.max_image_side > 0)
    for precision in TOLERANCES if has_clml else ():
        for verdict in check_forms(precision, None if request is None else str(request)):
            yield Check(verdict.form, "clml", "", precision, verdict.error, verdict.problem)


def _remedies(checks: Sequence[Check]) -> Iterator[str]:
    failed = [check for check in checks if check.problem]
    for (name, backend), count in Counter((c.name, c.backend) for c in failed).items():
        first = next(check for check in failed if (check.name, check.backend) == (name, backend))
        if backend == "clml":
            remedy = "Compile without -libs=clml."
        elif name in ESSENTIAL_TEMPLATES:
            remedy = "It has no substitute: use a setting that passed, or update the driver."
        else:
            remedy = f"Compile with --disable-template {name}."
        yield f"{name} ({backend}) fails {count} of its checks. {first.problem}\n{remedy}"


def _why(request: str | int | None, device: Device) -> str:
    if request is not None:
        return f"you asked for {request!r}"
    if wanted := os.environ.get("CLMLC_DEVICE", "").strip():
        return f"CLMLC_DEVICE is {wanted!r}"
    if len(list_devices()) == 1:
        return "it is the only one"
    kind = {"adreno": "it is an Adreno", "gpu": "there is no Adreno", "cpu": "there is no GPU"}
    ties = "among its kind, images, half arithmetic and compute units decide, in that order"
    return f"{kind[device.kind]}; {ties}"


def _notes(device: Device, why_pooled: str) -> Iterator[str]:
    if device.kind != "adreno":
        yield "It is no Adreno, so times say little about a phone. --device adb runs on one."
    if not device.max_image_side:
        yield "It has no images. Compile with --target opencl."
    if "cl_khr_fp16" not in device.extensions:
        yield "It lacks cl_khr_fp16: half precisions save memory there, but compute in float32."
    if why_pooled:
        yield f"Images are pooled, which takes more memory than an arena: {why_pooled}."
    yield from (f"On this machine: {printable(fault)}." for fault in broken_drivers())


def _versions() -> dict[str, str]:
    installed = {"clmlc": VERSION, "Python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            installed[name] = metadata.version(name)
    return {**installed, platform.system(): platform.machine()}


def _facts(device: Device) -> dict[str, Any]:
    facts = asdict(device, filter=lambda attribute, _: attribute.name != "handle")
    return {**facts, "extensions": sorted(device.extensions)}


def _describe(index: int, device: dict[str, Any], is_chosen: bool) -> list[str]:
    details = [
        f"{device['kind']}; {device['platform']}; driver {device['driver']}",
        f"{device['compute_units']} compute units, work-groups of {device['max_work_group']}, "
        f"{device['local_bytes'] >> 10} KiB local, images of {device['max_image_side']} a side",
        f"{device['memory_bytes'] >> 20} MiB, at most {device['max_allocation'] >> 20} MiB at once",
        *[f"extensions: {' '.join(device['extensions'])}"] * is_chosen,
    ]
    link = f" (C runtime, {device['link']})" if device["link"] else ""
    title = f"{'*' if is_chosen else ' '} {index}: {device['name']}{link}"
    return [printable(title), *(wrap(printable(text), "     ") for text in details)]


def _table(checks: Sequence[Check]) -> str:
    rows: dict[tuple[str, str], list[str]] = {}
    for check in checks:
        figure = "" if finite_or_none(check.error) is None else f"{check.error:.1e}"
        cell = f"FAIL {figure}".strip() if check.problem else figure
        rows.setdefault((check.name, check.scope or check.backend), []).append(cell)
    cells = [(*key, *row, *[""] * (len(TOLERANCES) - len(row))) for key, row in rows.items()]
    return text_table([("error of", "on", *TOLERANCES), *cells], "<<>>>")
