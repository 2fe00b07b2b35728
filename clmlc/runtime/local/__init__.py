"""Runs plans in this process. The only package that uses pyopencl."""
