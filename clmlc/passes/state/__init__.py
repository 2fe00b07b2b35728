"""Updates of state: finds those of a slice, orders them, and puts all in the state's own memory."""
