"""Searches the knobs of each distinct layer by measurement."""
