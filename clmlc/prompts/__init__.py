"""From messages to the ids of a prompt. It loads no NumPy, so that a child starts quickly."""
