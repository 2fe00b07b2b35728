"""`inspect` and `adreno-setup`."""

from typing import Annotated, Any

import typer

from clmlc.cli import common
from clmlc.errors import OptionError


def inspect(
    model: common.ModelPath,
    adreno: Annotated[
        str | None,
        typer.Option(metavar="740", help="Compile the kernels with Mesa for this Adreno."),
    ] = None,
    assembly: Annotated[bool, typer.Option("--assembly", help="Print Mesa's assembly.")] = False,
    target: common.Target = None,
    shape: common.Shapes = None,
    precision: common.Precision = None,
    keep_float32: common.KeepFloat32 = None,
    tuning: common.Tuning = None,
    device: common.Device = None,
    as_json: common.Json = False,
) -> None:
    """Show the steps of a model, and how its kernels compile for Adreno."""
    from attrs import asdict

    from clmlc.plan.artifact import is_artifact
    from clmlc.runtime.profile import text_table
    from clmlc.target import ADRENO_COMPUTE_UNITS
    from clmlc.tools.adreno.report import compile_for_adreno

    if assembly and not adreno:
        raise OptionError("--assembly needs a GPU to compile for. Add --adreno 740.")
    if adreno in ADRENO_COMPUTE_UNITS and not target and not is_artifact(model):
        target = f"opencl -device=adreno -model={adreno}"
    module = common.open_module(
        model, target, shape, precision, device, keep_float32=keep_float32, tuning=tuning
    )
    steps = [
        {"name": step.name, "backend": step.backend, "ops": step.ops, "nodes": step.nodes}
        for step in module.steps
    ]
    result: dict[str, Any] = {"steps": steps}
    if not adreno:
        rows = [(step.name, step.backend, ", ".join(step.nodes)) for step in module.steps]
        common.report(as_json, result, text_table([("step", "backend", "nodes"), *rows], "<<<"))
        return
    with common.progress("Compiling with Mesa"):
        reports = compile_for_adreno(module.steps, adreno)
    result["adreno"] = [
        asdict(report, filter=lambda field, _: assembly or field.name != "assembly")
        for report in reports
    ]
    table = [("step", "registers", "spill", "waves", "group/max", "mad share")]
    table += [
        (
            report.step[-30:],
            str(report.registers),
            str(report.spill_bytes),
            f"{report.waves}{' x2' * report.double_waves}",
            f"{report.work_group}/{report.largest_work_group}",
            "" if report.multiply_add_share is None else f"{report.multiply_add_share:.0%}",
        )
        for report in reports
    ]
    listings = [f"; {report.step}\n{report.assembly}\n" for report in reports if assembly]
    heading = f"Mesa's compiler for Adreno {adreno}. A phone's own compiler will differ."
    common.report(as_json, result, "\n".join([*listings, heading, text_table(table, "<>>>>>")]))


def adreno_setup(
    mirror: Annotated[
        str | None, typer.Option(metavar="URL", help="A Debian mirror. Default: apt's own.")
    ] = None,
) -> None:
    """Download Mesa's Adreno compiler for `inspect --adreno`."""
    from clmlc.tools.adreno import mesa

    with common.progress("Downloading and unpacking Mesa"):
        print(f"Mesa's Adreno compiler is in {mesa.install(mirror)}")
