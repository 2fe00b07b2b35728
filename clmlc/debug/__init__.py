"""Explains and checks a compiled model, and the device that it runs on."""
