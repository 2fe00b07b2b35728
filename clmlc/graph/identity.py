"""Recognises a lazy constant that is made again, as passes do for each entry, without a read."""

import functools
import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Concatenate, ParamSpec, TypeVar, cast

from clmlc.graph.core import Node
from clmlc.graph.lazy import Identity

P = ParamSpec("P")
T = TypeVar("T")


def identity_of(recipe: Hashable, sources: Sequence[Node]) -> Identity:
    """Of what a recipe makes of some constants. It lives as long as the first that is lazy."""
    first = next(filter(None, (source.lazy for source in sources)), None)
    if first is None:
        return Identity()
    key = recipe, *((source.type, _content(source)) for source in sources)
    return cast(Identity, first.identity.facts.setdefault(key, Identity()))


def _content(node: Node) -> Hashable:
    return node.lazy.identity if node.lazy else hashlib.sha256(node.value.tobytes()).digest()


def remembered(scan: Callable[Concatenate[Node, P], T]) -> Callable[Concatenate[Node, P], T]:
    """For a function of a constant's elements: it runs once for each lazy identity."""

    @functools.wraps(scan)
    def once(node: Node, /, *args: P.args, **named: P.kwargs) -> T:
        facts = node.lazy.identity.facts if node.lazy else {}
        if (key := (scan, node.dtype, args, *named.items())) not in facts:
            facts[key] = scan(node, *args, **named)
        return cast(T, facts[key])

    return once
