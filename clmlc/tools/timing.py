"""The timer of `clmlc.runtime.timing`, for the tools."""

from clmlc.runtime.timing import Timing, time_calls

__all__ = ["Timing", "time_calls"]
