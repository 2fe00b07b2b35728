"""Runs plans. The only layer that uses pyopencl; it knows no ops."""
