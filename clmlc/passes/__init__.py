"""Graph passes. Each is a plain function; `clmlc.compiler` lists them in order."""
