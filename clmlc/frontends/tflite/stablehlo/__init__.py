"""Converters for the StableHLO ops that LiteRT runs, or that converters leave in a file."""

from clmlc.frontends.tflite.stablehlo import arithmetic, indexing, windows  # noqa: F401
