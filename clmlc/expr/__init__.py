"""Scalar and index expressions. Constructors simplify, using the ranges of integers."""

from clmlc.expr.core import INDEX, Expr, Memory, const, lift, variable
from clmlc.expr.index import all_of, clamp, inside, ravel, unravel
from clmlc.expr.values import (
    branch,
    call,
    cast,
    combine,
    identity,
    lane,
    load,
    maximum,
    minimum,
    reduce,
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
    "lift",
    "load",
    "maximum",
    "minimum",
    "ravel",
    "reduce",
    "select",
    "texel",
    "unravel",
    "variable",
]
