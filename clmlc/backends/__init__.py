"""Turns fused groups into the steps of a plan."""
