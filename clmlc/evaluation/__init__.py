"""Measures a classifier's accuracy on a folder of photos."""
