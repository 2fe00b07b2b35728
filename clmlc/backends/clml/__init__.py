"""Qualcomm's CLML library: which ops it takes, and the calls that run them."""

from clmlc.backends.clml.codegen import generate
from clmlc.backends.clml.rules import RULES

__all__ = ["RULES", "generate"]
