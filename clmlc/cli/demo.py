"""`demo`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from clmlc.cli import common, compiling


@compiling.takes_only("target", "precision", "weights", "device")
def demo(
    options: compiling.Options,
    photo: Annotated[Path | None, typer.Argument(help="Default: a photo of a cat.")] = None,
    as_json: common.Json = False,
) -> None:
    """Compile ResNet-18 and classify a photo."""
    from clmlc.demo.classify import PHOTO, run_demo

    result = run_demo(
        photo or PHOTO, options, lambda activity: print(f"{activity}...", file=sys.stderr)
    )
    seeded = result["weights"] == "seeded"
    weights = "seeded weights, so the classes mean nothing" if seeded else result["weights"]
    lines = [f"ResNet-18 ({weights}) on {result['photo']}:"]
    lines += [
        f"  {found['probability']:6.1%}  class {found['index']:<3}  {found['name'] or ''}".rstrip()
        for found in result["classes"]
    ]
    lines.append("Scopes:")
    lines += [f"  {count:6}  {scope}" for scope, count in result["scopes"].items()]
    lines.append(f"Device: {result['device']}")
    caveat = common.hardware_caveat(result["device_kind"])
    lines.append(f"Time:   {result['median_ms']:.2f} ms, {result['launches']} launches{caveat}")
    if result["device_kind"] == "cpu" and set(result["scopes"]) != {"global"}:
        lines.append("A CPU emulates textures slowly. To use buffers, add --target opencl.")
    common.report(as_json, result, "\n".join(lines))
