"""Reads a `.pt2` file as data.

`torch.export.load` unpickles, evaluates formulas, imports modules, loads libraries, and writes the
file's names into Python source. Here PyTorch gets only plain tensors and a graph that was checked.
"""

import dataclasses
import functools
import io
import json
import keyword
import re
import types
import typing
from pathlib import Path
from typing import Any

import torch
from torch._export.serde import schema, serialize
from torch._export.serde.union import _Union
from torch.export.pt2_archive import PT2ArchiveReader, constants

from clmlc.frontends.pytorch import formulas, signatures
from clmlc.frontends.pytorch.weights import MappedArchive

_MODEL = "model"
_ARITHMETIC = re.compile(
    r"_operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|pos|abs|[lr]shift|and_|or_"
    r"|eq|ne|[lg][et])|math\.(ceil|floor|trunc)|torch\._?sym_(not|int|float|ite|max|min|sqrt|sum)"
)
_CONTROL = re.compile(
    r"torch\.ops\.higher_order\.(cond|while_loop|map_impl|(associative_)?scan"
    r"|wrap_with_(set_grad_enabled|autocast))"
    r"|torch\._functorch\.predispatch\."
    r"(_(add|remove)_batch_dim|_vmap_(in|de)crement_nesting|lazy_load_decompositions)"
)
_TENSOR_OP = re.compile(r"torch\.ops\.(aten|prims)\.(\w+)\.(\w+)")
_WITH_EFFECTS = ("from_file", "_print")
_QUERIES = ("sym_size", "sym_stride", "sym_numel", "sym_storage_offset")
_PATH = re.compile(r"""(?!(.*\.)?__\w+__(\.|$))[^"'\\]+""")
_CODE = (schema.CustomObjArgument, schema.TokenArgument)


class UnsafeError(Exception):
    """Says what the file holds that only running its code could read."""


def read(path: Path) -> tuple[Any, signatures.Check]:
    """The exported program, and the check of the sizes that it was exported for."""
    with path.open("rb") as stream:
        archive = PT2ArchiveReader(stream)
        if archive.read_string(constants.ARCHIVE_VERSION_PATH) != constants.ARCHIVE_VERSION_VALUE:
            raise ValueError("The archive is of another version.")
        program = _record(archive, constants.MODELS_FILENAME_FORMAT, schema.ExportedProgram)
        mapped = MappedArchive(path)
        weights = _tensors(
            archive, mapped, constants.WEIGHTS_DIR, constants.WEIGHTS_CONFIG_FILENAME_FORMAT
        )
        others = _tensors(
            archive, mapped, constants.CONSTANTS_DIR, constants.CONSTANTS_CONFIG_FILENAME_FORMAT
        )
    check = signatures.restate(program)
    return serialize.ExportedProgramDeserializer().deserialize(program, weights, others), check


def _record(archive: Any, name: str, kind: type) -> Any:
    return _parse(kind, json.loads(archive.read_bytes(name.format(_MODEL))))


_field_types = functools.cache(typing.get_type_hints)


def _parse(kind: Any, data: Any) -> Any:
    """JSON as a class of PyTorch's schema. PyTorch's own parser checks no value's type."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if data is None else _parse(parts[0], data)
    if origin is list and isinstance(data, list):
        return [_parse(parts[0], item) for item in data]
    if origin is dict and isinstance(data, dict):
        return {key: _parse(parts[1], item) for key, item in data.items()}
    if dataclasses.is_dataclass(kind) and isinstance(kind, type) and isinstance(data, dict):
        known = _field_types(kind)
        fields = {name: _parse(known[name], item) for name, item in data.items() if name in known}
        build: Any = getattr(kind, "create", kind) if issubclass(kind, _Union) else kind
        return build(**_checked(kind, fields))
    if kind is float:
        return float(data)
    if origin is None and isinstance(data, int if issubclass(kind, int) else kind):
        return data
    raise ValueError(f"{str(data)[:80]!r} is not of the type {kind.__name__}.")


def _checked(kind: type, fields: dict[str, Any]) -> dict[str, Any]:
    if kind in _CODE or "as_operator" in fields:
        raise UnsafeError("a custom object, or an op with side effects")
    for field, value in fields.items():
        if field in ("name", "as_name"):
            is_reserved = keyword.iskeyword(value) and kind is not schema.NamedArgument
            if value and (is_reserved or not value.isidentifier()):
                raise UnsafeError(f"the name {value!r}, which is not a plain word")
        elif field.endswith("_name") and not (value.isprintable() and _PATH.fullmatch(value)):
            raise UnsafeError(f"the name {value!r}, which is not the path of a weight")
    if kind is schema.Node:
        _check_call(fields["target"], fields["inputs"])
        fields["metadata"] = {
            key: text
            for key, text in fields["metadata"].items()
            if key in ("nn_module_stack", "torch_fn")
        }
    elif kind is schema.GraphModule:
        fields["metadata"] = {}
    elif kind is schema.Device:
        return {"type": "cpu"}
    elif kind is schema.SymExpr:
        try:
            fields["expr_str"] = formulas.symbolic(fields["expr_str"])
        except (SyntaxError, ValueError) as error:
            raise UnsafeError(f"the shape {fields['expr_str'][:80]!r}") from error
    return fields


def _check_call(target: str, inputs: list[Any]) -> None:
    if op := _TENSOR_OP.fullmatch(target):
        library, name, overload = op.groups()
        # Those without a kernel are TorchScript's built-in functions, such as `save`.
        full_name = f"{library}::{name}.{overload}".removesuffix(".default")
        is_safe = name not in _WITH_EFFECTS and (
            name in _QUERIES or torch._C._dispatch_has_kernel(full_name)
        )
    elif _ARITHMETIC.fullmatch(target):
        is_safe = not any("string" in given.arg.type for given in inputs)
    else:
        is_safe = bool(_CONTROL.fullmatch(target))
    if not is_safe:
        raise UnsafeError(f"a call of {target!r}, which is not one of this PyTorch's tensor ops")


def _tensors(archive: Any, mapped: MappedArchive, folder: str, listing: str) -> dict[str, Any]:
    if (together := f"{folder}{_MODEL}.pt") in archive.get_file_names():
        tensors = dict(_unpickle(archive, together))
    else:
        storage = functools.cache(
            lambda name: mapped.storage(folder + name) or _storage(archive, folder + name)
        )
        tensors = {
            name: _unpickle(archive, folder + entry.path_name)
            if entry.use_pickle
            else _tensor(name, entry, storage(entry.path_name))
            for name, entry in _record(archive, listing, schema.PayloadConfig).config.items()
        }
    for name, tensor in tensors.items():
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or vars(tensor):
            raise UnsafeError(f"{name!r}, which is not a plain tensor")
        if not (name.isprintable() and _PATH.fullmatch(name)):
            raise UnsafeError(f"the name {name!r}, which is not the path of a weight")
    return tensors


def _unpickle(archive: Any, name: str) -> Any:
    content = archive.read_bytes(name)
    try:
        return torch.load(io.BytesIO(content), "cpu", weights_only=True) if content else {}
    except Exception as error:
        raise UnsafeError(f"pickled objects in {name!r}") from error


def _storage(archive: Any, name: str) -> Any:
    content = bytearray(archive.read_bytes(name))
    return torch.frombuffer(content, dtype=torch.uint8).untyped_storage() if content else None


def _tensor(name: str, entry: Any, storage: Any) -> Any:
    meta = entry.tensor_meta
    dtype = serialize.deserialize_scalar_type(meta.dtype)
    shape = serialize.deserialize_size(meta.sizes)
    if 0 in shape:
        tensor = torch.empty(shape, dtype=dtype)
    elif storage is not None:
        strides = serialize.deserialize_stride(meta.strides)
        offset = serialize.deserialize_storage_offset(meta.storage_offset)
        tensor = torch.empty(0, dtype=dtype).set_(storage).as_strided(shape, strides, offset)
    else:
        raise ValueError(f"{name!r} holds no data. Load the weights before you export.")
    return torch.nn.Parameter(tensor, meta.requires_grad) if entry.is_param else tensor
