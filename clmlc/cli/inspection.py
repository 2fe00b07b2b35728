"""`inspect` and `adreno-setup`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from clmlc.cli import common, compiling
from clmlc.errors import OptionError

if TYPE_CHECKING:
    from clmlc.plan import Step


@compiling.takes_options()
def inspect(
    model: common.ModelPath,
    options: compiling.Options,
    tensors: Annotated[
        bool, typer.Option("--tensors", help="List the weights and tensors, with scopes and why.")
    ] = False,
    after: Annotated[
        str | None,
        typer.Option(
            "--ir",
            metavar="PASS",
            help="Print the IR after import, partition, simplify, decompose, layout, fuse, pair, "
            "copies, scopes, views, siblings, rows, state or final.",
        ),
    ] = None,
    kernels: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write each kernel's source there.")
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a report for a browser.")
    ] = None,
    adreno: Annotated[
        str | None,
        typer.Option(metavar="740", help="Compile the kernels with Mesa for this Adreno."),
    ] = None,
    assembly: Annotated[bool, typer.Option("--assembly", help="Print Mesa's assembly.")] = False,
    measure: Annotated[
        bool | None,
        typer.Option(help="Time the steps too. Default: with --device, or --target opencl."),
    ] = None,
    as_json: common.Json = False,
) -> None:
    """Show what the compiler made of a model."""
    from clmlc.debug import inspection
    from clmlc.debug.inspection.terminal import tensor_table, weight_table
    from clmlc.output_files import FileKind, protect
    from clmlc.plan.artifact import is_artifact
    from clmlc.target import ADRENO_COMPUTE_UNITS

    if assembly and not adreno:
        raise OptionError("--assembly needs a GPU to compile for. Add --adreno 740.")
    protect(html, FileKind.PAGE, [model, *compiling.files_in(options)])
    common.make_way_for(html)
    if kernels:
        _check_kernel_folder(kernels, html)
    if adreno in ADRENO_COMPUTE_UNITS and not is_artifact(model):
        options.setdefault("target", f"opencl -device=adreno -model={adreno}")
    if not (html or as_json) and (after is not None or tensors or adreno or kernels):
        # None of these shows a time.
        measure = False
    compiling.fetch(model)
    with common.progress(f"Compiling {Path(model).name}"):
        found = inspection.inspect(model, measure=measure, **options)
    result, texts = found.as_dict(), []
    if after is not None:
        texts.append(result.setdefault("ir", found.ir(after)))
    if tensors:
        texts += [weight_table(found.plan), "", tensor_table(found.plan)]
    if adreno:
        result["adreno"], text = _with_mesa(found.plan.steps, adreno, assembly)
        texts.append(text)
    if kernels:
        result["kernels"] = list(map(str, found.save_kernels(kernels)))
        texts.append(f"Wrote {len(result['kernels'])} sources to {kernels}")
    if html:
        found.save_html(html)
        texts.append(f"Wrote {result.setdefault('html', str(html))}")
    common.report(as_json, result, "\n".join(texts) or str(found))


def _check_kernel_folder(folder: Path, html: Path | None) -> None:
    """The kernels' own names are known only after compiling."""
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise OptionError(f"{folder} is a file. Give --kernels a folder.")
    if html:
        folder, html = (Path(os.path.realpath(path)) for path in (folder, html))
        if folder.is_relative_to(html) or (html.parent == folder and html.suffix == ".cl"):
            raise OptionError(f"--html and --kernels would both write {html}. Give another path.")


def _with_mesa(steps: "Sequence[Step]", adreno: str, assembly: bool) -> tuple[list[Any], str]:
    from attrs import asdict

    from clmlc.debug.mesa.report import compile_for_adreno
    from clmlc.text import text_table

    with common.progress("Compiling with Mesa"):
        reports = compile_for_adreno(steps, adreno)
    data = [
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
    return data, "\n".join([*listings, heading, text_table(table, "<>>>>>")])


def adreno_setup(
    mirror: Annotated[
        str | None, typer.Option(metavar="URL", help="A Debian mirror. Default: apt's own.")
    ] = None,
) -> None:
    """Download Mesa's Adreno compiler for `inspect --adreno`."""
    from clmlc.debug.mesa import driver

    with common.progress("Downloading and unpacking Mesa"):
        folder = driver.install(mirror)
    common.report(False, {}, f"Mesa's Adreno compiler is in {folder}")
