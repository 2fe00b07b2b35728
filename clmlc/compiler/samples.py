"""Pins what a user's own inputs need, by comparing a half model with its float32 twin."""

import functools
import warnings
from collections.abc import Mapping

import numpy as np
from attrs import evolve

from clmlc.compiler.accuracy import default_tolerance
from clmlc.compiler.explicit_state import run_explicitly
from clmlc.compiler.inputs import Arrays, naming
from clmlc.compiler.options import Options, as_flags
from clmlc.compiler.pin_search import find_pins
from clmlc.compiler.pipeline import build_plan
from clmlc.compiler.trial import Case, Task, Trial, quietly, run_case, with_whole_stream
from clmlc.errors import ClmlcWarning, InputError, OptionError
from clmlc.graph import Function
from clmlc.runtime.device import DeviceRequest
from clmlc.runtime.module import Module


def pinned_for(
    samples: Mapping[str, Arrays], source: Function, options: Options, device: DeviceRequest
) -> Options:
    """`options`, with the further pins that bring every sample within the tolerance."""
    if not samples or options.precision == "float32":
        return options
    tolerance = default_tolerance(source, options)

    @functools.lru_cache(1)
    def twin(pins: tuple[str, ...]) -> Module:
        exact = evolve(options, precision="float32", records=None, keep_float32=pins)
        with quietly():
            return Module(build_plan(source, exact), device)

    def with_the_same_weights(case: Case, pins: tuple[str, ...]) -> Arrays:
        return run_case(twin(pins), source, case)

    # The compilation that follows gives the same warnings.
    with quietly():
        cases = _with_answers(samples, source, twin(options.keep_float32))
        expected = with_the_same_weights if options.weights else None
        if not expected:
            twin.cache_clear()
        trial = Trial.of(Task(source, cases, tolerance, device, expected), options)
    if options.precision == "float16" and "cl_khr_fp16" not in trial.module.device.extensions:
        warnings.warn(
            f"{trial.module.device} has no half arithmetic, so the samples cannot show what half "
            "sums cost on a phone. Run them there (device='adb'), or use float16_acc32.",
            ClmlcWarning,
            stacklevel=5,
        )
    if not (failed := trial.failed):
        return options
    error = trial.worst_error(failed)
    symptom = f"has an error of {error:.1e} against float32, over {tolerance:g}"
    if failed in trial.run_errors:
        symptom = "fails the run"
    finding = f"In {options.precision}, {failed.name} {symptom}"
    if not (added := find_pins(trial, lambda _: None)):
        raise OptionError(
            f"{finding}, and no pins mend every sample. Use the precision float32; "
            "`clmlc verify` with these inputs names the step."
        )
    pins = [*options.keep_float32, *added]
    warnings.warn(
        f"{finding}. Every sample passes with {', '.join(added)} kept in float32, so that is "
        f"applied. The same without samples: keep_float32={pins!r}, or "
        + as_flags("keep_float32", pins),
        ClmlcWarning,
        stacklevel=5,
    )
    return evolve(options, keep_float32=pins)


def _with_answers(samples: Mapping[str, Arrays], source: Function, exact: Module) -> list[Case]:
    cases = []
    for name, inputs in samples.items():
        with naming(f"{name} fails in float32 too"):
            outputs = run_explicitly(exact, inputs, source.updates)
            for output, array in outputs.items():
                if array.size and np.isnan(array).all():
                    raise InputError(f"Output {output!r} is all NaN. Give other samples.")
        cases.append(Case(name, inputs, outputs))
    return with_whole_stream(source, cases)
