"""Runs every template, unpacking and integer arithmetic on a device, and compares with NumPy."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from attrs import frozen

from clmlc import ir
from clmlc.backends.opencl.kernel_spec import KernelSpec
from clmlc.backends.opencl.pricing import Schedule, ranked
from clmlc.backends.opencl.scheduling import choose_schedules
from clmlc.backends.opencl.templates import TEMPLATES, UNPACKING, Config, Template
from clmlc.backends.stages import Stages
from clmlc.compiler.kernels import partition_into_kernels
from clmlc.compiler.options import DEFAULT_TARGET
from clmlc.compiler.pipeline import generate
from clmlc.compiler.preparation import prepare
from clmlc.compiler.step_checks import StepCheck, check_steps
from clmlc.debug.clml_check import TOLERANCES
from clmlc.debug.integer_check import ARITHMETIC, share_wrong
from clmlc.errors import DeviceError, UnreachableError
from clmlc.frontends.state import with_state
from clmlc.graph import Node, Shape, constant
from clmlc.graph.quantized import Quantized, grid_of
from clmlc.ir import nn
from clmlc.ops.attention import attention
from clmlc.ops.movement import split
from clmlc.ops.overwrite import update_slice
from clmlc.ops.quantization import dequantize_blocks
from clmlc.ops.suppression import non_max_suppression
from clmlc.runtime.device import DeviceRequest
from clmlc.runtime.inputs import seeded_inputs


def _weights(*shape: int) -> Node:
    return ir.const(np.random.default_rng(shape).uniform(-1, 1, shape))


def _pruned(*shape: int) -> Node:
    values = _weights(*shape).value
    return ir.const(values * (np.abs(values) > 0.7))


def _packed(bits: int, shape: Shape, blocks: Shape) -> Node:
    """With zero points. Half of the scales would be denormals as halves."""
    random, grid = np.random.default_rng(shape), grid_of(shape, blocks)
    codes, zeros = (random.integers(2**bits, size=size, dtype=np.uint8) for size in (shape, grid))
    scales = random.uniform(-(2.0**-13), 2.0**-13, grid).astype(np.float16).astype(np.float32)
    return dequantize_blocks(constant(codes), constant(scales), constant(zeros), blocks)


def _with_high_bits(shape: Shape) -> Node:
    """As GGUF's types have them, with offsets."""
    random, grid = np.random.default_rng(shape), grid_of(shape, (1, 32))
    codes = constant(random.integers(32, size=shape, dtype=np.uint8))
    zeros = constant(np.zeros(grid, np.float32))
    scales, offsets = (constant(random.uniform(-0.1, 0.1, grid), "float32") for _ in range(2))
    return constant(Quantized(codes, scales, zeros, (1, 32), "float32", offsets, (5, 0)))


def _finished(x: Node) -> Node:
    return nn.leaky_relu(nn.bias_add(x, _weights(x.shape[1])), 0.5)


def _reduced(x: Node) -> Node:
    """A softmax of an input would stay float32."""
    y = nn.conv2d(x, _weights(22, 22, 1, 1))
    return nn.softmax(y + nn.global_avg_pool2d(y), 1)


def _attended(x: Node) -> Node:
    q, k, v = split(nn.dense(ir.reshape(x, (2, 77, 18)), _weights(46, 18) * 0.3), (12, 12, 22), -1)
    return attention(q, k, v, after=0)


def _decoded(x: Node) -> Node:
    """One query in each of six heads, of which three share their keys."""
    keys, values = split(ir.tanh(ir.reshape(x, (2, 77, 18))) * _weights(1, 1, 18), (16, 2), -1)
    return attention(ir.var("query", (6, 1, 16)), keys, values)


def _gated(x: Node) -> Node:
    row = ir.reshape(x, (1, 2772))
    gate, up = (nn.dense(row, _packed(4, (21, 2772), (1, 32)) * n) * 256 for n in (1, -0.5))
    return ir.sigmoid(gate) * up


def _suppressed(x: Node) -> Node:
    boxes = ir.reshape(x, (1, 693, 4))
    scores = ir.reshape(_weights(1386), (1, 2, 693))
    return non_max_suppression(boxes, scores, 9, ir.const(0.25), None, False).data


def _overwritten(x: Node) -> Node:
    """At a position that the data sets."""
    rows = ir.tanh(nn.avg_pool2d(x, (7, 1)))
    start = ir.var("position", (), "int32") + 2
    return update_slice(ir.var("cache", x.shape), rows, {2: start})


def _unpacked(x: Node) -> Node:
    """Each way to read words: by tiles, for one row and in a look-up; with 4, 5 and 8 bits."""
    y = ir.reshape(nn.conv2d(x, _packed(8, (38, 22, 1, 1), (1, 22, 1, 1))) * 16, (-1, 76))
    y = nn.dense(y, _packed(4, (21, 76), (1, 32))) * 256
    y = nn.dense(ir.reshape(y, (1, -1)), _packed(8, (45, 1323), (1, 16))) * 4
    y = nn.dense(nn.dense(y, _packed(4, (128, 45), (1, 32))) * 256, _with_high_bits((45, 128)))
    rows = ir.const([3, 0, 8], "int32") + ir.var("position", (), "int32") * 0
    return nn.softmax(y + ir.take(_packed(4, (9, 45), (1, 32)), rows, 0) * 256, 0)


_DEMANDING = {"tile_x": 2, "tile_c": 2, "split": 2, "team": 4, "side": 4}
"""So small a layer might get none of these by default, and a real one would."""
_FOR_ONE_TOKEN: dict[str, tuple[Callable[[Node], Node], Config]] = {
    "attention": (_decoded, {"team": 16, "sharers": 4, "parts": 2}),
    "matvec": (_gated, {"split": 64, "fused": 1}),
}
"""A second layer, for the knobs that only a language model's steps have."""
# At the usual shape, Intel's CPU runtime takes half a minute to build the input transform.
_SHAPES = {"winograd": (1, 22, 13, 11)}
# Each other takes a tensor of shape (2, 22, 9, 7): no side fills a tile or a slice of four.
LAYERS: dict[str, Callable[[Node], Node]] = {
    "sparse": lambda x: _finished(nn.conv2d(x, _pruned(22, 22, 1, 1))),
    "depthwise": lambda x: _finished(nn.conv2d(x, _weights(22, 1, 3, 3), padding=1, groups=22)),
    "conv_1x1": lambda x: _finished(nn.conv2d(x, _weights(22, 22, 1, 1))),
    "winograd": lambda x: _finished(nn.conv2d(x, _weights(22, 22, 3, 3), padding=1)),
    "conv": lambda x: _finished(nn.conv2d(x, _weights(13, 22, 3, 3), strides=2, padding=1)),
    "conv_transpose": lambda x: _finished(nn.conv2d_transpose(x, _weights(22, 9, 3, 4), 2)),
    "matmul": lambda x: _finished(nn.dense(ir.reshape(x, (7, 396)), _weights(21, 396))),
    "matvec": lambda x: _finished(
        nn.dense(ir.reshape(x, (3, 924)), _packed(4, (21, 924), (1, 32))) * 256
    ),
    "attention": _attended,
    "pool": lambda x: nn.avg_pool2d(x, 3, padding=1) * ir.tanh(nn.max_pool2d(x, 3, padding=1)),
    "reduction": _reduced,
    "suppression": _suppressed,
    "overwrite": _overwritten,
    "generic": lambda x: ir.tanh(ir.concatenate([nn.max_pool2d(x, 2), nn.avg_pool2d(x, 2)], 1)),
}


@frozen
class Check:
    name: str
    """A template, or a form of a CLML op."""
    backend: str
    scope: str
    """Or the integer type whose arithmetic is checked."""
    precision: str
    error: float | None
    problem: str
    """Empty if it passed."""


def layer_for(template: Template) -> ir.Function:
    x = ir.var("x", shape=_SHAPES.get(template.name, (2, 22, 9, 7)))
    result = LAYERS[template.name](x)
    if template.name == "overwrite":
        return with_state(ir.Function(ir.free_vars(result), result), {"cache": "output"})
    # An output is a float32 buffer, so only a further step has the layer write textures and halves.
    if result.type.is_float:
        result = nn.avg_pool2d(result, 2) if result.type.rank == 4 else nn.softmax(result, 0)
    return ir.Function([x], result)


def check_templates(device: DeviceRequest, has_images: bool) -> Iterator[Check]:
    measures = {template.name: partial(_error_of, template) for template in TEMPLATES}
    for name, error_of in (measures | _OF_MANY_TEMPLATES).items():
        for scope in ("texture", "buffer")[not has_images :]:
            for precision, tolerance in TOLERANCES.items():
                measure = partial(error_of, scope == "texture", precision, device)
                verdict = _judged(measure, tolerance, "The answer is wrong.")
                yield Check(name, "opencl", scope, precision, *verdict)
    for dtype in ARITHMETIC:
        problem = f"Its {dtype} arithmetic is wrong, so a model that uses that type may be too."
        verdict = _judged(partial(share_wrong, dtype, device), 0, problem)
        yield Check("generic", "opencl", dtype, "float32", *verdict)


def _judged(
    measure: Callable[[], float], tolerance: float, problem: str
) -> tuple[float | None, str]:
    try:
        error = measure()
    except UnreachableError:
        raise
    except DeviceError as failure:
        return None, str(failure)
    return error, "" if error <= tolerance else problem


def _demanding(spec: KernelSpec, template: Template, wanted: Config) -> Schedule:
    knobs = template.knobs(spec)
    fixed = {name: value for name, value in wanted.items() if value in knobs.get(name, ())}
    return next(ranked(spec, [template], fixed))


def _error_of(template: Template, textures: bool, precision: str, device: DeviceRequest) -> float:
    """Of this template's steps alone, so that one bad template does not condemn the others."""
    steps = _checked(layer_for(template), template, textures, precision, device)
    if template.name in _FOR_ONE_TOKEN:
        layer, wanted = _FOR_ONE_TOKEN[template.name]
        result = layer(ir.var("x", (2, 22, 9, 7)))
        function = ir.Function(ir.free_vars(result), result)
        steps += _checked(function, template, textures, precision, device, wanted)
    return max(step.error for step in steps if step.template == template.name)


def _unpacking_error(textures: bool, precision: str, device: DeviceRequest) -> float:
    result = _unpacked(ir.var("x", (2, 22, 9, 7)))
    function = ir.Function(ir.free_vars(result), result)
    return max(step.error for step in _checked(function, None, textures, precision, device))


_OF_MANY_TEMPLATES = {UNPACKING: _unpacking_error}


def _checked(
    layer: ir.Function,
    template: Template | None,
    textures: bool,
    precision: str,
    device: DeviceRequest,
    wanted: Config = _DEMANDING,
) -> list[StepCheck]:
    target = f"{DEFAULT_TARGET} -textures={textures:d}"
    source, options = prepare(layer, target, precision=precision)
    function, specs = partition_into_kernels(source, options)
    kernels = [
        (spec, _demanding(spec, template, wanted) if template and template.accepts(spec) else usual)
        for spec, usual in choose_schedules(specs, None)
    ]
    stages = Stages()
    plan = generate(function, kernels, options, stages)
    inputs = seeded_inputs([*(plan.tensors[index] for index in plan.inputs), *plan.state.values()])
    return check_steps(plan, *stages.lowered[-1], inputs, device)
