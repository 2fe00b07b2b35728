"""What the cost model knows of a device. docs/cost-model.md explains each number."""

import functools
import json
from pathlib import Path

from attrs import evolve, frozen

FITTED_FILE = Path(__file__).with_name("device_profiles.json")
"""Written by `python -m benchmarks.fit_profiles`."""


@frozen(kw_only=True)
class Hardware:
    """What is looked up and not fitted. Sizes are of one compute unit; registers are vectors."""

    registers: int
    most_waves: int
    most_groups: int
    local_bytes: int
    cache_bytes: int
    line_bytes: int
    lanes_a_request: int
    """The neighbouring items whose accesses of one line are served together."""
    largest_group: int
    most_registers: int
    most_at_a_barrier: int
    """A default keeps within these three: items, registers of an item, and items that meet at a
    barrier, which must all have registers at once."""
    unrolled_sums: int
    """A default unrolls the depth while the turns times the vectors of sums stay within this."""
    has_half_arithmetic: bool = True
    deepest_stage: int = 0
    """The most slices of the depth that a default keeps in local memory."""
    thin_outputs: int = 16
    launch_bound_elements: int = 0
    """For the `pair` pass: up to so many output channels it costs little to compute an input again,
    and below so many elements a kernel takes less than its launch. Tuning records are found by
    what is fused, so no fit may move these two."""


@frozen(kw_only=True)
class Rates:
    """Microseconds, for one wave on one compute unit unless the name or a note says otherwise."""

    launch: float
    group: float
    multiply_add: float
    half_multiply_add: float
    operation: float
    half_read: float
    """What it takes besides, to widen the halves of one read from a buffer."""
    texture_read: float
    texture_byte: float
    texture_line: float
    buffer_read: float
    buffer_byte: float
    buffer_line: float
    written_line: float
    local_access: float
    cache_byte: float
    """For each byte that a work-group brings to its compute unit."""
    memory_byte: float
    reread_byte: float
    """Both are for the whole device."""
    wait: float
    read_wait: float
    miss_wait: float
    barrier: float
    lone_wave: float
    """How many times slower a wave issues its work than a full compute unit does."""
    roomy_registers: float
    crowding: float
    """The slowdown for each register beyond the roomy ones."""
    winograd_2: float
    winograd_4: float
    """How many times longer Winograd's kernels take than their terms say, by the tile's side."""
    overlap: float
    """Near 0 the terms add up. The larger it is, the more the longest hides the others."""


@frozen
class DeviceProfile:
    hardware: Hardware
    rates: Rates
    basis: str
    """Where the rates come from, to follow the word `estimated`."""
    error: float
    """The factor within which four in five left-out layers were estimated, on the fitted device."""


_ADRENO = Hardware(
    registers=12288,
    most_waves=16,
    most_groups=16,
    local_bytes=32768,
    cache_bytes=2**19,
    line_bytes=64,
    lanes_a_request=64,
    largest_group=128,
    most_registers=28,
    most_at_a_barrier=128,
    # Asked to unroll a short loop, Mesa writes out all of it, and spills.
    unrolled_sums=0,
)
HARDWARE = {
    "660": evolve(_ADRENO, registers=8192, cache_bytes=2**17, most_at_a_barrier=64),
    "730": _ADRENO,
    "740": _ADRENO,
    "gpu": Hardware(
        # It has 16384, but its timings fit kernels that take a third more than they declare.
        registers=12288,
        most_waves=64,
        most_groups=32,
        local_bytes=228 * 1024,
        cache_bytes=50 * 2**20,
        line_bytes=128,
        lanes_a_request=8,
        largest_group=256,
        most_registers=40,
        most_at_a_barrier=256,
        unrolled_sums=64,
        has_half_arithmetic=False,
        deepest_stage=4,
        thin_outputs=32,
        launch_bound_elements=2**20 + 1,
    ),
    "cpu": Hardware(
        registers=2**20,
        most_waves=1,
        most_groups=1,
        local_bytes=2**20,
        cache_bytes=2**20,
        line_bytes=64,
        lanes_a_request=32,
        largest_group=128,
        most_registers=28,
        most_at_a_barrier=256,
        unrolled_sums=0,
    ),
}
_SOURCES = {
    **{model: f"public timings of TVM's kernels on an Adreno {model}" for model in HARDWARE},
    "gpu": "timings of these kernels on an NVIDIA H200",
    "cpu": "timings of these kernels in Intel's CPU runtime on an AMD EPYC",
}


@functools.cache
def built_in_profile(kind: str, model: str) -> DeviceProfile:
    """`model` is an Adreno's number, or another device's name."""
    name = kind
    if kind == "adreno":
        number = int(model) if model.isdecimal() else 740
        name = "660" if number < 700 else "730" if number < 740 else "740"
    is_fitted = model == name or (name == "gpu" and "H200" in model)
    fitted = json.loads(FITTED_FILE.read_bytes())[name]
    basis = f"{'fitted to' if is_fitted else 'extrapolated from'} {_SOURCES[name]}"
    return DeviceProfile(HARDWARE[name], Rates(**fitted["rates"]), basis, fitted["error"])
