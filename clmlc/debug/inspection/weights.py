"""How a plan stores its weights."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from clmlc.plan import ITEM_SIZES, Plan, Role, Tensor
from clmlc.text import sides, size

HEADINGS = ("weight", "shape", "type", "scales", "zeros", "scope", "size")
_FEWEST_LISTED = 1024
"""A float constant with fewer elements, or with one axis, is a bias or the like."""


def weight_bytes(plan: Plan) -> int:
    """Of all constants on the device, those of a library's regions too."""
    return plan.fixed_bytes(Role.CONSTANT) + sum(step.weight_bytes for step in plan.external_steps)


def weight_facts(plan: Plan) -> list[dict[str, Any]]:
    """Of each constant outside regions. The words, scales and zero points of a weight are one."""
    packed = {note["tensors"][0]: note for note in plan.notes.get("weights", ())}
    parts = {index for note in packed.values() for index in note["tensors"]}
    as_read = [*(index for step in plan.steps for index in step.reads), *range(len(plan.tensors))]
    return [
        _of_packed(plan, packed[n]) if n in packed else _of_plain(n, plan.tensors[n])
        for n in dict.fromkeys(as_read)
        if n in packed or (plan.tensors[n].role is Role.CONSTANT and n not in parts)
    ]


def float32_bytes(plan: Plan) -> int:
    """What the constants outside regions would take unpacked. What is shared counts once."""
    sizes: dict[Hashable, int] = {}
    for weight in weight_facts(plan):
        tensor = plan.tensors[weight["tensors"][0]]
        is_float = weight["scales"] or tensor.dtype.startswith("float")
        item = ITEM_SIZES["float32" if is_float else tensor.storage]
        sizes[tensor.shared_as] = math.prod(weight["shape"]) * item
    return sum(sizes.values())


def _of_plain(index: int, tensor: Tensor) -> dict[str, Any]:
    facts = {"name": tensor.name, "shape": list(tensor.shape), "storage": tensor.storage}
    unscaled = {"scales": None, "blocks": None, "zero_points": False}
    return facts | unscaled | {"scope": tensor.scope, "bytes": tensor.nbytes, "tensors": [index]}


def _of_packed(plan: Plan, note: Mapping[str, Any]) -> dict[str, Any]:
    parts = [plan.tensors[index] for index in note["tensors"]]
    words = max(parts, key=lambda tensor: (tensor.storage == "uint32", tensor.nbytes))
    tensors = sorted(note["tensors"], key=lambda index: plan.tensors[index] is not words)
    return {
        **{key: note[key] for key in ("name", "shape", "storage")},
        "scales": _granularity(note["shape"], note["blocks"]),
        **{key: note[key] for key in ("blocks", "zero_points")},
        "scope": words.scope,
        "bytes": sum({tensor.shared_as: tensor.nbytes for tensor in parts}.values()),
        "tensors": tensors,
    }


def _granularity(shape: Sequence[int], blocks: Sequence[int]) -> str:
    varying = [block for block, extent in zip(blocks, shape, strict=True) if block < extent]
    return "tensor" if not varying else "channel" if varying == [1] else "block"


def weight_rows(plan: Plan) -> Iterator[tuple[str, ...]]:
    """Under `HEADINGS`. The small constants share a row."""
    others = []
    for weight in weight_facts(plan):
        shape, scales = weight["shape"], weight["scales"]
        if not scales and (math.prod(shape) < _FEWEST_LISTED or math.prod(shape) in shape):
            others.append(weight["bytes"])
            continue
        if scales == "block":
            scales = sides([side for side in weight["blocks"] if side > 1] or [1])
        yield (
            weight["name"],
            sides(shape),
            weight["storage"],
            f"per {scales}" if scales else "",
            ("yes" if weight["zero_points"] else "no") if scales else "",
            "buffer" if weight["scope"] == "global" else "image",
            size(weight["bytes"]),
        )
    if others:
        yield (f"{len(others)} more", *[""] * 5, size(sum(others)))


def weight_total(plan: Plan) -> str:
    own, unpacked = plan.fixed_bytes(Role.CONSTANT), float32_bytes(plan)
    share = f", {own / unpacked:.3f} of their {size(unpacked)} in float32" if unpacked else ""
    in_regions = weight_bytes(plan) - own
    rest = f" Regions hold {size(in_regions)} more, which are not packed." if in_regions else ""
    return f"These constants take {size(own)}{share}.{rest}"
