import pytest

import clmlc
from clmlc import ir
from clmlc.runtime.selection import resolve_target
from clmlc.target import parse_target


def test_adreno_profiles_and_tvm_attributes():
    assert parse_target("opencl -device=adreno").texture_spatial_limit == 16384
    target = parse_target("opencl --device=adreno -model=830 -max_num_threads=64 -keys=adreno,gpu")
    assert (target.compute_units, target.max_threads, target.textures) == (12, 64, True)


@pytest.mark.parametrize(
    "text",
    [
        "opencl -device=adreno -libs=clml",
        "opencl -device=adreno, clml",
        "clml,opencl -device=adreno, llvm",
    ],
)
def test_ways_to_ask_for_clml(text):
    assert parse_target(text).libs == ("clml",)


def test_plain_opencl_describes_the_device_at_hand(device):
    target = resolve_target("opencl")
    assert (target.kind, target.compute_units) == (device.kind, device.compute_units)
    assert target.kind != "cpu" or not target.textures


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "cuda"}, "Unknown target 'cuda'.*opencl"),
        ({"target": "opencl -device=mali"}, "Known: adreno"),
        ({"target": "opencl -devise=adreno"}, "Did you mean '-device'"),
        ({"target": "opencl -device=adreno -model=1"}, "630, 640"),
        ({"target": "opencl -device=adreno -libs=cudnn"}, "Known: clml"),
        ({"target": "opencl -device=adreno -max_num_threads=many"}, "whole number"),
        ({"target": "clml"}, "has no 'opencl'"),
        ({"precision": "fp16"}, "float32, float16_acc32, float16"),
        ({"opt_level": 9}, "0, 1, 2, 3"),
        ({"shapes": {"y": (1,)}}, "Unknown input in shapes 'y'"),
    ],
)
def test_unknown_words_list_the_known_ones(options, message):
    x = ir.var("x", (1,))
    with pytest.raises(clmlc.OptionError, match=message):
        clmlc.compile(ir.Function([x], -x), **options)
