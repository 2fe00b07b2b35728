"""Language models: from a hub name or a GGUF file to text."""
