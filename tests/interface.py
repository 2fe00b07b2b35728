"""The public interface as lines of facts. `python -m tests.interface` pins the new ones.

A line of released/interface.txt is never changed or removed: some program relies on it.
"""

import inspect
import re
from pathlib import Path
from types import ModuleType

import typer.main

import clmlc
from clmlc.cli import app
from clmlc.files import c_sources

PINNED = Path(__file__).parent / "released" / "interface.txt"
# Their other members, and their constructors, are the compiler's.
_DOCUMENTED_MEMBERS = {"clmlc.ir.Value": ["shape", "dtype"], "clmlc.ir.Function": []}
_MADE_BY_CLMLC = ("clmlc.Module", "clmlc.ir.Value", "clmlc.onnx_backend.PreparedModel")


def pinned():
    return PINNED.read_text().splitlines()


def current():
    command = typer.main.get_command(app)
    header = (c_sources() / "include" / "clmlc.h").read_text()
    return [*python_facts("clmlc", clmlc), *command_facts("clmlc", command), *c_facts(header)]


def python_facts(name, value):
    if isinstance(value, ModuleType):
        for member in value.__all__:
            yield from python_facts(f"{name}.{member}", getattr(value, member))
    elif isinstance(value, type) and issubclass(value, Exception):
        yield from (f"{name} extends {base.__name__}" for base in value.__mro__[1:-2])
    elif isinstance(value, type):
        yield from [name] if name in _MADE_BY_CLMLC else _call_facts(name, value)
        public = [member for member in vars(value) if member[0] != "_" or member == "__call__"]
        for member in _DOCUMENTED_MEMBERS.get(name, public):
            yield from python_facts(f"{name}.{member}", getattr(value, member))
    else:
        yield from _call_facts(name, value) if callable(value) else [name]


def _call_facts(name, function):
    """An argument that may be left out can be added without changing a line."""
    parameters = inspect.signature(function).parameters.values()
    required = [p.name for p in parameters if p.default is p.empty and "*" not in str(p)]
    yield f"{name}({', '.join(required)})"
    for place, p in enumerate(parameters):
        kind = f"at {place}" if p.kind is p.POSITIONAL_OR_KEYWORD else p.kind.description
        default = "" if p.default is p.empty else f", default {p.default!r}"
        yield f"{name}: {p.name}, {kind}{default}"


def command_facts(name, command):
    yield " ".join(["$", name, *(p.name.upper() for p in command.params if p.required)])
    for p in command.params:
        if p.param_type_name == "argument":
            yield f"$ {name}: {p.name.upper()}"
            continue
        # A flag that can be repeated can also be given once.
        values = [""] if p.is_flag else [" VALUE", " VALUE..."][: 1 + p.multiple]
        flags = [*p.opts, *p.secondary_opts]
        yield from (f"$ {name}: {flag}{value}" for flag in flags for value in values)
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from command_facts(f"{name} {word}", subcommand)


def c_facts(header):
    code = " ".join(re.sub(r"/\*.*?\*/|^#[^\n]*", "", header, flags=re.S | re.M).split())
    yield from (f"C {declaration}" for declaration in re.findall(r"CLMLC_API ([^;]+);", code))
    for body, name in re.findall(r"typedef \w+ \w+ \{([^}]*)\} (\w+);", code):
        members = filter(None, map(str.strip, body.split(";" if ";" in body else ",")))
        yield from (f"C {name}: {member}, at {place}" for place, member in enumerate(members))


if __name__ == "__main__":
    known = set(pinned())
    with PINNED.open("a") as stream:
        stream.writelines(f"{fact}\n" for fact in current() if fact not in known)
