"""Damages ONNX models, and checks that each is compiled or refused, quickly and in 2 GB.

python -m tests.fuzz.damage FIRST LAST
"""

import copy
import os
import random
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np

import clmlc
from tests.fuzz.cases import proto_of
from tests.fuzz.generator import draw_case

_EXTREMES = (0, 1, -1, 2, -7, 9, 1000, 70_000, 2**31 - 1, 2**31, 2**40, 2**63 - 1, -(2**63))
_SECONDS = 5
_MUTANTS = 10


class TooSlow(BaseException):
    """Passes every handler in the compiler."""


def with_changed_bytes(case, chooser):
    model = proto_of(case)
    content = bytearray(model.SerializeToString())
    if chooser.random() < 0.1:
        return content[: chooser.randrange(len(content))]
    # Most of a file is weights, in which any bytes are valid.
    is_structure = np.ones(len(content), bool)
    for tensor in model.graph.initializer:
        if len(tensor.raw_data) > 64:
            start = content.find(tensor.raw_data)
            is_structure[start : start + len(tensor.raw_data)] = False
    for _ in range(chooser.choice([1, 1, 2])):
        position = chooser.choice(np.flatnonzero(is_structure))
        content[position] ^= chooser.choice([1 << chooser.randrange(8), chooser.randrange(1, 256)])
    return content


def with_changed_numbers(case, chooser):
    """A well-formed file, with an extreme attribute, index or size, or a wrong operand."""
    case = copy.deepcopy(case)
    node = chooser.choice(case["nodes"])
    tensors = [case["tensors"].get(name, {}) for name in node["inputs"]]
    holders = [(node["attributes"], name) for name in node["attributes"] if name != "domain"]
    holders += [
        (tensor, "value")
        for tensor in tensors
        if tensor.get("dtype") == "int64" and "value" in tensor
    ]
    if holders and chooser.random() < 0.7:
        holder, key = chooser.choice(holders)
        while isinstance(holder[key], list) and holder[key]:
            holder, key = holder[key], chooser.randrange(len(holder[key]))
        holder[key] = chooser.choice(_EXTREMES)
        return proto_of(case).SerializeToString()
    if chooser.random() < 0.5:
        names = ["", *case["tensors"], *(n["outputs"][0] for n in case["nodes"])]
        node["inputs"][chooser.randrange(len(node["inputs"]))] = chooser.choice(names)
        return proto_of(case).SerializeToString()
    model = proto_of(case)
    if dimensions := [d for value in model.graph.input for d in value.type.tensor_type.shape.dim]:
        chooser.choice(dimensions).dim_value = chooser.choice(_EXTREMES)
    return model.SerializeToString()


def outcome(path, settings):
    # The processor's time, so that a busy machine does not fail it.
    signal.setitimer(signal.ITIMER_PROF, _SECONDS)
    try:
        module = clmlc.compile(path, settings["target"], precision=settings["precision"])
        module.save(os.devnull)
    except clmlc.Error:
        return "refused"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return "compiled"


def _stop(*_):
    raise TooSlow


def main(first, last):
    resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
    signal.signal(signal.SIGPROF, _stop)
    warnings.simplefilter("ignore")
    counts = dict.fromkeys(["refused", "compiled", "failed"], 0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        for seed in range(first, last):
            chooser = random.Random(seed)
            case = draw_case(chooser, "onnx-packed" if seed % 4 == 3 else "onnx")
            for number in range(_MUTANTS):
                damage = with_changed_bytes if number % 2 else with_changed_numbers
                path.write_bytes(damage(case, chooser))
                try:
                    counts[outcome(path, case["settings"])] += 1
                except (Exception, TooSlow):
                    counts["failed"] += 1
                    print(f"Seed {seed}, mutant {number}:", traceback.format_exc(-4), flush=True)
    print(counts)
    return counts["failed"]


if __name__ == "__main__":
    sys.exit(bool(main(*map(int, sys.argv[1:]))))
