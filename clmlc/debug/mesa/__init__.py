"""Compiles kernels with Mesa's Adreno compiler, and reports on the code. Nothing executes.

It is not the compiler on phones: it shows spills and overheads, and predicts no time.
"""
