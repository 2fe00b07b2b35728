"""Scalar and index expressions. Constructors simplify, using the ranges of integers."""

from clmlc.expr.core import Expr, Memory, const, lift, variable
from clmlc.expr.index import all_of, clamp, inside, ravel, unravel
from clmlc.expr.spans import INDEX
from clmlc.expr.values import (
    branch,
    call,
    cast,
    combine,
    identity,
    lane,
    last_where,
    load,
    maximum,
    minimum,
    operate,
    reduce,
    reduce_first,
    reinterpret,
    select,
    texel,
)

__all__ = [
    "INDEX",
    "Expr",
    "Memory",
    "all_of",
    "branch",
    "call",
    "cast",
    "clamp",
    "combine",
    "const",
    "identity",
    "inside",
    "lane",
    "last_where",
    "lift",
    "load",
    "maximum",
    "minimum",
    "operate",
    "ravel",
    "reduce",
    "reduce_first",
    "reinterpret",
    "select",
    "texel",
    "unravel",
    "variable",
]
