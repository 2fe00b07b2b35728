"""Where a tensor lies on the device: its placement, and its scope."""
