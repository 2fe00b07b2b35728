"""The targets that tests compile for."""

TEXTURES = "opencl -device=adreno"
BUFFERS = "opencl -device=adreno -textures=0"

CLML = f"{TEXTURES} -libs=clml"
