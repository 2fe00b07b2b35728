"""Language models, from a hub's folder or a GGUF file to the functions that generate tokens."""
