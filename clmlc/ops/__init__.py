"""Each op once: attributes, type rule, NumPy reference, fusion kind and lowering."""

# Gives nodes their arithmetic operators.
from clmlc.graph import elementwise as elementwise
