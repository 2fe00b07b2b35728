"""Photos as the inputs of a model. Needs Pillow."""
