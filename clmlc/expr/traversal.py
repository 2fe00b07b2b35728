"""Recursion that does not use Python's stack: a fused kernel's expression can be thousands deep."""

from collections.abc import Callable, Generator
from typing import Any, TypeVar

Part = TypeVar("Part")
Result = TypeVar("Result")
Visit = Generator[Part, Result, Result]
"""A recursive function's call, with `(yield part)` where it would call itself."""


def traverse(visit: Callable[[Part], Visit[Part, Result]], root: Part) -> Result:
    calls = [visit(root)]
    result: Any = None
    while calls:
        try:
            part = calls[-1].send(result)
        except StopIteration as returned:
            calls.pop()
            result = returned.value
        else:
            calls.append(visit(part))
            result = None
    return result
