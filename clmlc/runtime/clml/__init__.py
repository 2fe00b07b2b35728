"""Runs CLML steps through the C shim in `runtime/clml/`."""
