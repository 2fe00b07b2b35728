"""The one cost function. docs/cost-model.md explains it."""

import functools
import math
from collections import defaultdict

import numpy as np

from clmlc.backends.cost.needs import Access, Count, Counts, Needs
from clmlc.device_profile import Hardware, Rates
from clmlc.target import Target

Demand = dict[str, Count]
"""A launch on the busiest compute unit, in all that no rate changes. Most keys name a rate."""

_OPERATIONS_OF_AN_ITEM = 20
"""To find its place."""
_USABLE_REGISTERS = 2 / 3
"""The share of a compute unit's that one work-group takes before the compiler has to economise."""


def demand_of(needs: Needs, target: Target) -> Demand:
    hardware, items = target.profile.hardware, math.prod(needs.group)
    counts = [np.ceil(extent / side) for extent, side in zip(needs.grid, needs.group, strict=True)]
    share = np.maximum(math.prod(counts) / target.compute_units, 1)
    groups, waves = _in_rounds(share), np.ceil(items / target.wave_size)
    demand: Demand = defaultdict(
        float,
        groups=groups,
        waves=groups * waves,
        shifts=_in_rounds(np.maximum(np.ceil(share) / _resident_groups(needs, waves, target), 1)),
        registers=needs.registers,
        register_room=hardware.registers * _USABLE_REGISTERS / items,
        operation=needs.operations + _OPERATIONS_OF_AN_ITEM,
        local_access=needs.local_accesses,
        wait=needs.waits,
        barrier=needs.barriers,
        winograd_2=int(needs.winograd_side == 2),
        winograd_4=int(needs.winograd_side == 4),
    )
    demand["half_multiply_add" if needs.in_half else "multiply_add"] = needs.multiply_adds
    present = tuple(map(np.minimum, needs.grid, needs.group))
    together = _first_items(needs.group, hardware.lanes_a_request)
    for access in needs.accesses:
        _add_access(demand, access, present, together, counts, hardware)
    return demand


def terms_of(demand: Demand, rates: Rates) -> dict[str, Count]:
    """The microseconds that each part of the device would take alone."""

    def priced(*names: str) -> Count:
        return sum(getattr(rates, name) * demand[name] for name in names if name in demand)

    arithmetic = priced("multiply_add", "half_multiply_add", "operation", "half_read")
    textures = priced("texture_read", "texture_byte", "texture_line")
    buffers = priced("buffer_read", "buffer_byte", "buffer_line", "written_line", "local_access")
    alone = rates.lone_wave * (arithmetic + textures + buffers)
    return {
        "arithmetic": demand["waves"] * arithmetic,
        "textures": demand["waves"] * textures,
        "buffers": demand["waves"] * buffers,
        "cache": demand["groups"] * priced("cache_byte"),
        "memory": priced("memory_byte", "reread_byte"),
        "latency": demand["shifts"] * (alone + priced("wait", "read_wait", "miss_wait", "barrier")),
        "work-groups": demand["groups"] * rates.group,
    }


def microseconds_of(demand: Demand, rates: Rates) -> Count:
    power, terms = 1 + rates.overlap, terms_of(demand, rates).values()
    # In units of the longest, or a high power would overflow.
    longest = functools.reduce(np.maximum, terms, 1e-9)
    busy = longest * sum((term / longest) ** power for term in terms) ** (1 / power)
    roomy = np.minimum(rates.roomy_registers, demand["register_room"])
    crowding = 1 + rates.crowding * np.maximum(demand["registers"] - roomy, 0)
    winograd = rates.winograd_2 ** demand["winograd_2"] * rates.winograd_4 ** demand["winograd_4"]
    return rates.launch + busy * crowding * winograd


def estimate(needs: Needs, target: Target) -> tuple[float, str]:
    """The milliseconds of one launch, and the term that bounds it."""
    demand, rates = demand_of(needs, target), target.profile.rates
    terms = {"launch": rates.launch, **terms_of(demand, rates)}
    return float(microseconds_of(demand, rates)) / 1e3, max(terms, key=terms.__getitem__)


def risks_a_spill(needs: Needs, hardware: Hardware) -> Count:
    """A spill costs more than any estimate can gain, and no timing here shows where it starts."""
    meeting = (needs.barriers > 0) * math.prod(needs.group)
    return (needs.registers > hardware.most_registers) | (meeting > hardware.most_at_a_barrier)


def _in_rounds(count: Count) -> Count:
    """Groups end at different times, so a last, partial round costs about half of what it idles."""
    return (count + np.ceil(count)) / 2


def _resident_groups(needs: Needs, waves: Count, target: Target) -> Count:
    hardware = target.profile.hardware
    room = np.minimum(
        hardware.registers / (needs.registers * target.wave_size), hardware.most_waves
    )
    by_memory = hardware.local_bytes / np.maximum(needs.local_bytes, 1)
    return np.clip(np.floor(np.minimum(room / waves, by_memory)), 1, hardware.most_groups)


def _first_items(group: Counts, lanes: Count) -> Counts:
    """How far so many neighbouring items reach along each axis of their group."""
    reach = []
    for side in group:
        reach.append(np.minimum(np.maximum(lanes, 1), side))
        lanes = lanes / side
    return tuple(reach)


def _add_access(
    demand: Demand,
    access: Access,
    present: Counts,
    together: Counts,
    counts: list[Count],
    hardware: Hardware,
) -> None:
    lines, own_bytes, passes = access.count, access.count * access.fresh * access.width, 0
    for axis, stride in enumerate(access.strides):
        if np.any(stride):
            lines = lines * (1 + (together[axis] - 1) * np.minimum(stride / hardware.line_bytes, 1))
            own_bytes = own_bytes * present[axis]
        elif axis:
            # Groups start along the first axis, so along any other they meet the tensor anew.
            passes = passes + counts[axis] - 1
    missed = access.size / (access.size + hardware.cache_bytes)
    added = {"cache_byte": own_bytes, "memory_byte": access.size}
    added["reread_byte"] = passes * (access.size * missed)
    if access.is_write:
        added["written_line"] = lines
    else:
        path = "texture" if access.is_texture else "buffer"
        added |= {"read_wait": access.count, f"{path}_read": access.count, f"{path}_line": lines}
        added["half_read"] = access.count * (access.is_half and not access.is_texture)
        added[f"{path}_byte"] = access.count * access.width
    if access.run is not None:
        added["miss_wait"] = access.count / np.minimum(
            access.run, hardware.line_bytes / access.width
        )
    for name, amount in added.items():
        demand[name] = demand[name] + amount
