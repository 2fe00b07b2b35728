"""Runs modules in the C runtime: on this machine, on a phone over adb, or on a host over ssh."""
