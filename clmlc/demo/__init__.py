"""`clmlc demo`: a network that needs no model file, and a photo for it."""
