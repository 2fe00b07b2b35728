"""`compile`: from a model to a module."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from attrs import asdict, converters, evolve, field, fields_dict, frozen
from numpy.typing import ArrayLike

from clmlc.backends.assembly import Lowered, assemble
from clmlc.backends.external import is_region, lower_regions
from clmlc.backends.libraries import BACKENDS, Offloaded
from clmlc.backends.opencl.lowering import Schedule, lower
from clmlc.backends.opencl.records import Record, read_records
from clmlc.backends.opencl.scheduling import choose_schedules
from clmlc.backends.opencl.site import Site
from clmlc.backends.opencl.templates import TEMPLATES
from clmlc.backends.overflow import most_tensors
from clmlc.backends.stages import Stages
from clmlc.errors import OptionError, unknown
from clmlc.files import PathLike
from clmlc.frontends import import_model
from clmlc.frontends.binding import needs_names
from clmlc.frontends.formats import parsed
from clmlc.frontends.pixels import declared_pipelines
from clmlc.graph import Function
from clmlc.graph.printer import format_reasons
from clmlc.graph.regions import regions_of
from clmlc.passes.borders import border_storage, convert_borders
from clmlc.passes.fusion import fuse
from clmlc.passes.layout import assign_layouts
from clmlc.passes.limits import check_runnable
from clmlc.passes.memory import plan_memory
from clmlc.passes.pairing import pair_with_producers
from clmlc.passes.precision import PRECISIONS, check_pins, storage_types
from clmlc.passes.scopes import assign_scopes, insert_copies
from clmlc.passes.simplify import decompose, simplify
from clmlc.passes.views import share_storage
from clmlc.plan import Plan
from clmlc.plan.validation import validate
from clmlc.preprocess import Pipeline
from clmlc.preprocess.graphs import prepend, settle
from clmlc.preprocess.text import as_pipeline
from clmlc.runtime.module import Module
from clmlc.runtime.remote import DeviceRequest
from clmlc.target import Target, parse_target

DEFAULT_TARGET = "opencl -device=adreno"
ESSENTIAL_TEMPLATES = ("generic", "suppression")
"""No other template computes what these do."""
NOTED_OPTIONS = (
    "opt_level",
    "keep_float32",
    "disabled_templates",
    "keep_small_regions",
    "sparse",
    "preprocess",
)
"""A plan's notes hold them, so that `verify` can compile it again."""
_OPT_LEVELS = (0, 1, 2, 3)
# Tracing recurses through the ops of one kernel, of which there are at most MOST_FUSED_OPS.
_STACK_FRAMES = 4000


def _names(given: Sequence[str]) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) for name in names):
        raise OptionError(f"Give nodes and templates as a list of their names, not as {given!r}.")
    return names


@frozen
class Options:
    target: Target
    precision: str = "float32"
    opt_level: int = 3
    keep_float32: tuple[str, ...] = field(default=(), converter=_names)
    disabled_templates: tuple[str, ...] = field(default=(), converter=_names)
    records: Sequence[Record] | None = None
    keep_small_regions: bool = False
    sparse: bool | None = None
    preprocess: Pipeline | None = field(default=None, converter=converters.optional(as_pipeline))
    declared: Mapping[str, str] = field(factory=dict, eq=False)
    """The pipelines that the model's metadata asks for, by input."""

    def __attrs_post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise OptionError(unknown("precision", self.precision, PRECISIONS))
        if self.opt_level not in _OPT_LEVELS:
            raise OptionError(
                f"opt_level must be one of the numbers 0, 1, 2, 3, not {self.opt_level!r}."
            )
        for name in ("sparse", "keep_small_regions"):
            if getattr(self, name) not in (None, False, True):
                raise OptionError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        optional = [t.name for t in TEMPLATES if t.name not in ESSENTIAL_TEMPLATES]
        for name in self.disabled_templates:
            if name in ESSENTIAL_TEMPLATES:
                raise OptionError(
                    f"The template {name!r} has no substitute, so it cannot be disabled. "
                    f"These can: {', '.join(optional)}."
                )
            if name not in optional:
                raise OptionError(unknown("template", name, optional))


def compile(
    model: object,
    target: str = DEFAULT_TARGET,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    precision: str = "float32",
    params: Mapping[str, ArrayLike] | None = None,
    opt_level: int = 3,
    keep_float32: Sequence[str] = (),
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
) -> Offloaded:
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
    return _offload(function, options)


def prepare(
    model: object,
    target: str,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    params: Mapping[str, ArrayLike] | None = None,
    example_inputs: object = None,
    tuning: PathLike | None = None,
    device: DeviceRequest = None,
    **settings: Any,
) -> tuple[Function, Options]:
    """Checks the arguments of `compile`, and reads the model. `settings` are `Options`."""
    known = [name for name in fields_dict(Options) if name not in ("target", "records", "declared")]
    for name in settings.keys() - known:
        raise OptionError(unknown("option", name, known))
    records = None if tuning is None else read_records(tuning)
    options = Options(parse_target(target, device), records=records, **settings)
    if isinstance(model, Offloaded):
        # The fallback plan needs the whole graph, and the precision may differ now.
        libs = tuple(dict.fromkeys([*model.libs, *options.target.libs]))
        keep = options.keep_small_regions or model.keep_small_regions
        options = evolve(options, target=evolve(options.target, libs=libs), keep_small_regions=keep)
        model = model.source
    model = parsed(model)
    function = import_model(model, shapes, params, example_inputs)
    if options.preprocess:
        pipeline = settle(options.preprocess, function)
        function, options = prepend(pipeline, function), evolve(options, preprocess=pipeline)
    elif any(param.type.rank == 4 and 3 in param.shape for param in function.params):
        options = evolve(options, declared=declared_pipelines(model))
    check_pins(function, options.keep_float32)
    return function, options


def build_plan(source: Function, options: Options, stages: Stages | None = None) -> Plan:
    stages = stages or Stages(is_kept=False)
    stages.note("import", source)
    function, sites = partition_into_kernels(source, options, stages)
    kernels = choose_schedules(sites, options.records, options.disabled_templates)
    plan = generate(function, kernels, options, stages)
    if options.target.libs:
        plan = _with_regions(source, plan, options, stages)
    given, defaults = asdict(options, recurse=False), Options(options.target)
    noted = {name: given[name] for name in NOTED_OPTIONS if given[name] != getattr(defaults, name)}
    if options.preprocess:
        noted["preprocess"] = asdict(options.preprocess)
    declared = {"declared_preprocess": options.declared} if options.declared else {}
    by_name = {"needs_names": True} if needs_names(source) else {}
    return evolve(plan, notes={**plan.notes, "options": noted, **declared, **by_name})


def _offload(function: Function, options: Options) -> Offloaded:
    return Offloaded(
        function,
        options.target.libs,
        options.precision,
        options.keep_float32,
        options.opt_level,
        options.keep_small_regions,
    )


def _with_regions(source: Function, plain: Plan, options: Options, stages: Stages) -> Plan:
    """The plan that uses the target's libraries, with `plain` as its fallback."""
    plan, offloaded = plain, _offload(source, options)
    if regions_of(offloaded):
        stages.note("partition", offloaded)
        options = evolve(options, keep_float32=sorted(offloaded.pins))
        function, sites = partition_into_kernels(convert_borders(offloaded), options, stages)
        kernels = choose_schedules(sites, options.records, options.disabled_templates)
        plan = evolve(generate(function, kernels, options, stages), fallback=plain)
    printed = plan.notes["ir"] + format_reasons(offloaded.reasons)
    return evolve(plan, notes={**plan.notes, "ir": printed, "reasons": offloaded.reasons})


def partition_into_kernels(
    function: Function, options: Options, stages: Stages | None = None
) -> tuple[Function, list[Site]]:
    """The passes that work on the graph."""
    target, note = options.target, (stages or Stages(is_kept=False)).note
    target = evolve(target, max_arguments=most_tensors(target, options.precision))
    function = simplify(function, options.opt_level)
    note("simplify", function)
    function = check_runnable(decompose(function, target.max_arguments))
    note("decompose", function)
    function, layouts = assign_layouts(function)
    note("layout", function)
    groups = fuse(function, layouts, options.opt_level, target.max_arguments)
    note("fuse", function, groups, layouts)
    if options.opt_level:
        groups = pair_with_producers(function, groups, layouts, target)
    note("pair", function, groups, layouts)
    function, groups, layouts = insert_copies(function, groups, layouts, target)
    note("copies", function, groups, layouts)
    storage = storage_types(function, options.precision, options.keep_float32, groups)
    storage |= border_storage(function)
    scoped = assign_scopes(groups, layouts, storage, target)
    note("scopes", function, scoped)
    if options.opt_level:
        scoped = share_storage(scoped)
    note("views", function, scoped)
    return function, [Site.of(g, options.target, options.precision, options.sparse) for g in scoped]


def generate(
    function: Function,
    kernels: Sequence[tuple[Site, Schedule]],
    options: Options,
    stages: Stages | None = None,
) -> Plan:
    """The passes that work on kernels."""
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _STACK_FRAMES))
    lowered = [
        Lowered(site.group, site.stored, ()) if is_region(site.group) else lower(site, schedule)
        for site, schedule in kernels
    ]
    lowered = lower_regions(lowered, BACKENDS)
    if stages and stages.is_kept:
        stages.lowered.append((function, lowered))
    plan = assemble(function, lowered, options.target.text, options.precision)
    plan = plan_memory(plan)
    validate(plan)
    return plan
