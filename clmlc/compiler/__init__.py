"""`compile`: from a model to a module."""

from collections.abc import Mapping, Sequence
from typing import Any

from attrs import evolve, fields_dict
from numpy.typing import ArrayLike

from clmlc.backends.libraries import PartitionedModel
from clmlc.backends.opencl.tuning_records import read_records
from clmlc.compiler.inputs import GivenInputs, InputSource, named_inputs
from clmlc.compiler.options import DEFAULT_TARGET, ESSENTIAL_TEMPLATES, NOTED_OPTIONS, Options
from clmlc.compiler.pipeline import build_plan, generate, partition_into_kernels, partition_model
from clmlc.compiler.samples import pinned_for
from clmlc.errors import OptionError, unknown
from clmlc.files import PathLike
from clmlc.frontends import import_model
from clmlc.frontends.formats import parsed
from clmlc.frontends.pixels import declared_pipelines
from clmlc.graph import Function
from clmlc.passes.precision import check_pins
from clmlc.preprocess import Pipeline
from clmlc.preprocess.models import prepend, resolve
from clmlc.runtime.device import DeviceRequest
from clmlc.runtime.module import Module
from clmlc.target import parse_target

__all__ = [
    "DEFAULT_TARGET",
    "ESSENTIAL_TEMPLATES",
    "NOTED_OPTIONS",
    "Options",
    "build_plan",
    "compile",
    "generate",
    "partition_for_clml",
    "partition_into_kernels",
    "prepare",
]


def compile(
    model: object,
    target: str = DEFAULT_TARGET,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    precision: str = "float32",
    params: Mapping[str, ArrayLike] | None = None,
    opt_level: int = 3,
    keep_float32: Sequence[str] = (),
    samples: GivenInputs | None = None,
    disabled_templates: Sequence[str] = (),
    example_inputs: object = None,
    tuning: PathLike | None = None,
    sparse: bool | None = None,
    preprocess: Pipeline | str | None = None,
    keep_small_regions: bool = False,
    device: DeviceRequest = None,
) -> Module:
    """Compiles a model for a target.

    Args:
        model: the path of an ONNX, TFLite or `.pt2` file, an `onnx.ModelProto`, a `torch.export`
            program, a `torch.nn.Module` or a `clmlc.ir.Function`.
        target: `opencl -device=adreno`, which needs no device, or `opencl` for the one at hand.
        shapes: the shapes of the inputs that the model leaves open.
        precision: `float32`, `float16_acc32` or `float16`.
        params: inputs to freeze to constants.
        opt_level: 0 fuses nothing.
        keep_float32: nodes whose operands and results stay float32 in the half precisions.
        samples: real inputs, each a dict as `Module.run` takes. A half precision is compared with
            float32 on them, on the device, and the nodes that they need are pinned too.
        disabled_templates: kernel templates not to use, for a driver that miscompiles them.
        example_inputs: the arguments with which to trace a `torch.nn.Module`.
        tuning: a file of records from `clmlc.tune`.
        sparse: whether pruned layers run on sparse kernels; by default, where tuning chose them.
        preprocess: a `clmlc.preprocess.Pipeline`, or `imagenet`. The model then takes frames.
        keep_small_regions: with `-libs=clml`, offloads even what cannot pay for its copies.
        device: where the module runs; overrides `CLMLC_DEVICE`.
    """
    function, options = prepare(
        model,
        target,
        shapes=shapes,
        precision=precision,
        params=params,
        opt_level=opt_level,
        keep_float32=keep_float32,
        samples=samples,
        disabled_templates=disabled_templates,
        example_inputs=example_inputs,
        tuning=tuning,
        sparse=sparse,
        preprocess=preprocess,
        keep_small_regions=keep_small_regions,
        device=device,
    )
    return Module(build_plan(function, options), device)


def partition_for_clml(
    model: object,
    params: Mapping[str, ArrayLike] | None = None,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    precision: str = "float32",
    keep_small_regions: bool = False,
) -> PartitionedModel:
    """The model as a function that calls CLML subgraphs, to print, interpret or compile.

    Its `reasons` say, by node name, why each other op stays on OpenCL.
    """
    function, options = prepare(
        model,
        f"{DEFAULT_TARGET} -libs=clml",
        shapes=shapes,
        params=params,
        precision=precision,
        keep_small_regions=keep_small_regions,
    )
    return partition_model(function, options)


def prepare(
    model: object,
    target: str,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    params: Mapping[str, ArrayLike] | None = None,
    example_inputs: object = None,
    tuning: PathLike | None = None,
    samples: GivenInputs | InputSource | None = None,
    device: DeviceRequest = None,
    **settings: Any,
) -> tuple[Function, Options]:
    """Checks the arguments of `compile`, reads the model, and turns samples into pins.

    `settings` are `Options`.
    """
    known = [name for name in fields_dict(Options) if name not in ("target", "records", "declared")]
    for name in settings.keys() - known:
        raise OptionError(unknown("option", name, known))
    records = None if tuning is None else read_records(tuning)
    options = Options(parse_target(target, device), records=records, **settings)
    if isinstance(model, PartitionedModel):
        # The fallback plan needs the whole graph, and the precision may differ now.
        libs = tuple(dict.fromkeys([*model.libs, *options.target.libs]))
        keep = options.keep_small_regions or model.keep_small_regions
        options = evolve(options, target=evolve(options.target, libs=libs), keep_small_regions=keep)
        model = model.source
    model = parsed(model)
    function = import_model(model, shapes, params, example_inputs)
    if options.preprocess:
        pipeline = resolve(options.preprocess, function)
        function, options = prepend(pipeline, function), evolve(options, preprocess=pipeline)
    elif any(param.type.rank == 4 and 3 in param.shape for param in function.params):
        options = evolve(options, declared=declared_pipelines(model))
    check_pins(function, options.keep_float32)
    named = named_inputs(samples, "samples", function, options)
    return function, pinned_for(named, function, options, device)
