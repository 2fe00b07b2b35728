"""Reads the whole flatbuffer at once, so that damage shows here and nowhere later."""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from clmlc.errors import ModelError
from clmlc.frontends.tflite.model import Model, Operator, Signature, Subgraph, Tensor
from clmlc.frontends.tflite.scales import with_scales
from clmlc.frontends.tflite.schema import (
    has_unknown_options,
    names,
    numbers,
    options,
    pick,
    schema,
    tables,
    text,
)
from clmlc.frontends.tflite.tensors import Content, Tensors, content_of

_SCHEMA_VERSION = 3
_OP_TYPES = names(schema.BuiltinOperator)


def read_tflite(path: Path) -> Model:
    content = content_of(path)
    try:
        model = schema.Model.GetRootAs(content, 0)
        if model.Version() != _SCHEMA_VERSION:
            raise ValueError(f"its schema version is {model.Version()}, not {_SCHEMA_VERSION}")
        op_types = [_op_type(code) for code in tables(model, "OperatorCodes")]
        tensors, graphs = Tensors(model, content, path), tables(model, "Subgraphs")
        if not graphs:
            raise ValueError("it holds no graph")
        read = [_subgraph(table, op_types, tensors, content) for table in graphs]
        signatures = [
            _signature(table, *pick(read, table.SubgraphIndex(), "subgraph"))
            for table in tables(model, "SignatureDefs")
        ]
    except (struct.error, ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise ModelError(
            f"{path} is a damaged or truncated TFLite file ({error}). Download or convert it again."
        ) from error
    return Model(tuple(subgraph for subgraph, _ in read), tuple(signatures))


def _op_type(code: Any) -> str:
    number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
    if number == schema.BuiltinOperator.CUSTOM:
        return text(code.CustomCode()) or "CUSTOM"
    return _OP_TYPES.get(number, f"Builtin operator {number}")


def _subgraph(
    table: Any, op_types: Sequence[str], reader: Tensors, content: Content
) -> tuple[Subgraph, list[Tensor]]:
    entries = tables(table, "Tensors")
    inputs, outputs = numbers(table, "Inputs"), numbers(table, "Outputs")
    named: dict[int, str] = {}
    taken: set[str] = set()
    # Names may be missing or repeated. Inputs and outputs get first choice.
    for index in dict.fromkeys([*inputs, *outputs, *range(len(entries))]):
        name = text(pick(entries, index, "tensor").Name())
        while not name or name in taken:
            name = f"{name or 'tensor'}_{index}"
        named[index] = name
        taken.add(name)
    plain = [reader.read(entry, named[n]) for n, entry in enumerate(entries)]
    tensors = [with_scales(plain[n], e.Quantization(), plain) for n, e in enumerate(entries)]
    operators = tuple(
        Operator(
            pick(op_types, op.OpcodeIndex(), "operator code"),
            tuple(None if n == -1 else pick(tensors, n, "tensor") for n in numbers(op, "Inputs")),
            tuple(pick(tensors, n, "tensor") for n in numbers(op, "Outputs")),
            tuple(pick(tensors, n, "tensor") for n in numbers(op, "Intermediates")),
            options(op),
            _custom_options(op, content),
            has_unknown_options(op),
        )
        for op in tables(table, "Operators")
    )
    taken_in, given_out = (tuple(tensors[n] for n in side) for side in (inputs, outputs))
    return Subgraph(taken_in, given_out, operators), tensors


def _signature(table: Any, subgraph: Subgraph, tensors: Sequence[Tensor]) -> Signature:
    inputs, outputs = (
        {text(p.Name()): pick(tensors, p.TensorIndex(), "tensor") for p in tables(table, side)}
        for side in ("Inputs", "Outputs")
    )
    return Signature(text(table.SignatureKey()), subgraph, inputs, outputs)


def _custom_options(op: Any, content: Content) -> bytes:
    # A file over 2 GB keeps them after the flatbuffer.
    if (offset := op.LargeCustomOptionsOffset()) > 1:
        return struct.unpack_from(f"{op.LargeCustomOptionsSize()}s", content, offset)[0]
    return bytes(numbers(op, "CustomOptions"))
