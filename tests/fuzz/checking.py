"""Compiles and runs a case, and compares it with onnxruntime."""

import os
import random
import warnings
from unittest import mock

import numpy as np
from attrs import evolve

import clmlc
from clmlc import compiler
from clmlc.backends.opencl import scheduling
from clmlc.backends.opencl.lowering import candidates
from clmlc.backends.opencl.records import Record
from tests.fuzz.cases import evaluate, feeds_of, proto_of
from tests.fuzz.nhwc import with_channels_last

# A few roundings of a stored value. An output may be off by `_MARGIN` times what they do to it.
_NOISE = {"float32": 2e-6, "float16_acc32": 4e-4, "float16": 1e-3}
_MARGIN = 6
_PROFILES = {
    "adreno": {},
    "gpu": {"kind": "gpu", "compute_units": 132, "wave_size": 32},
    "cpu": {"kind": "cpu", "compute_units": 2, "wave_size": 32},
}


def check(case):
    """Raises unless the case gives the right answer twice. Returns its module."""
    settings = case["settings"]
    environment = {"CLMLC_ARENA": str(int(settings["arena"])), "CLMLC_CLML": "simulator"}
    with mock.patch.dict(os.environ, environment, CLMLC_POISON="1"), warnings.catch_warnings():
        # Falling back from CLML is a warning, and would hide what is being tested.
        warnings.filterwarnings("error", ".*CLML", clmlc.ClmlcWarning)
        module = build(case)
        first, second = (module.run(feeds_of(case)) for _ in range(2))
    compare(case, first)
    for name, array in first.items():
        np.testing.assert_array_equal(second[name], array, f"The second run changes {name}")
    return module


def build(case):
    settings = case["settings"]
    names = ("precision", "opt_level", "keep_float32", "keep_small_regions")
    chosen = {name: settings[name] for name in names}
    function, options = compiler.prepare(proto_of(case), settings["target"], **chosen)
    options = evolve(options, target=evolve(options.target, **_PROFILES[settings["kind"]]))
    if settings.get("channels_last"):
        function = with_channels_last(function)
    if settings["knobs"]:
        chooser = random.Random(settings["knobs"])
        _, sites = compiler.partition_into_kernels(function, options)
        records = [_random_record(site, chooser) for site in sites if site.needs_kernel]
        options = evolve(options, records=records or None)
    return clmlc.Module(compiler.build_plan(function, options))


def compare(case, outputs):
    expected = evaluate(case)
    noise = _NOISE[case["settings"]["precision"]]
    disturbed = [evaluate(case, noise, seed) for seed in range(4)]
    assert list(outputs) == case["outputs"]
    for name, got in outputs.items():
        wanted = expected[name]
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), name
        allowed = _MARGIN * max(_gaps(values[name], wanted).max() for values in disturbed)
        gaps = _gaps(got, wanted)
        if wrong := np.count_nonzero(~(gaps <= allowed)):
            worst = tuple(map(int, np.unravel_index(np.argmax(gaps), gaps.shape)))
            raise AssertionError(
                f"{wrong} of {gaps.size} elements of {name} are off by over {allowed:.2g}. "
                f"At {worst} it is {got[worst]} instead of {wanted[worst]}."
            )


def _gaps(got, wanted):
    return np.abs(got.astype(np.float64) - wanted)


def _random_record(site, chooser):
    """What the tuner might have written."""
    templates = candidates(site)
    odds = [{"generic": 1, "winograd": 20}.get(template.name, 4) for template in templates]
    (template,) = chooser.choices(templates, odds)
    knobs = scheduling.knobs_of(site, template)
    configs = ({name: chooser.choice(knobs[name]) for name in knobs} for _ in range(100))
    config = next((config for config in configs if template.allows(site, config)), {})
    return Record(
        workload=scheduling.workload_of(site),
        precision=site.precision,
        device="",
        driver="",
        layer="",
        template=template.name,
        config=config,
        microseconds=1,
        trials=1,
    )
