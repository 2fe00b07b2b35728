"""Shares memory between temporary tensors whose lifetimes do not overlap.

A plan runs on any device, so it holds two answers: offsets in one arena, for devices that can put
an image on a buffer, and slots of a pool for the others.
"""

import bisect
from collections import defaultdict
from collections.abc import Mapping

from attrs import evolve

from clmlc.plan.types import ARENA_ALIGNMENT, Plan, Tensor, round_up

_MOST_COMPARED_PAIRS = 500_000
"""Fitting tensors between others takes time and memory for each pair that is live at once."""


def plan_memory(plan: Plan) -> Plan:
    spans = lifetimes(plan)
    if _overlapping_pairs(spans) > _MOST_COMPARED_PAIRS:
        offsets, slots = _reuse_equal_tensors(plan.tensors, spans)
    else:
        conflicts = _conflicts(spans)
        offsets = _arena_offsets(plan.tensors, conflicts)
        slots = _pool_slots(plan.tensors, conflicts)
    tensors = tuple(
        evolve(tensor, offset=offsets[index], slot=slots[index]) if index in spans else tensor
        for index, tensor in enumerate(plan.tensors)
    )
    return evolve(plan, tensors=tensors)


def share_slots(entries: Mapping[str, Plan]) -> dict[str, Plan]:
    """Entries never run at once, so one pool serves them all, as one arena does."""
    if len(entries) == 1:
        return dict(entries)
    plans = [each for plan in entries.values() for each in (plan, plan.fallback) if each]
    owners: list[Tensor] = []
    numbers: dict[tuple[int, int], int] = {}
    conflicts: dict[int, list[int]] = {}
    for plan in plans:
        padded = {t.slot for t in plan.tensors if t.is_temporary and t.scope == "global.texture"}
        slots = plan.slots()
        together = list(range(len(owners), len(owners) + len(slots)))
        for slot, owner in slots.items():
            numbers[id(plan), slot], conflicts[len(owners)] = len(owners), together
            owners.append(evolve(owner, scope="global.texture") if slot in padded else owner)
    shared = _pool_slots(tuple(owners), conflicts)

    def renumbered(plan: Plan) -> Plan:
        tensors = tuple(
            evolve(t, slot=shared[numbers[id(plan), t.slot]]) if t.is_temporary else t
            for t in plan.tensors
        )
        return evolve(plan, tensors=tensors, fallback=plan.fallback and renumbered(plan.fallback))

    return {name: renumbered(plan) for name, plan in entries.items()}


def lifetimes(plan: Plan) -> dict[int, range]:
    """For each temporary tensor, the steps from its first writer to its last reader."""
    spans: dict[int, range] = {}
    for number, step in enumerate(plan.steps):
        for index in (*step.writes, *step.reads):
            if plan.tensors[index].is_temporary:
                spans[index] = range(spans[index].start if index in spans else number, number + 1)
    return spans


def live_bytes(plan: Plan) -> list[int]:
    """The bytes of the temporary tensors that are live at each step. No plan can use less."""
    live = [0] * len(plan.steps)
    for index, span in lifetimes(plan).items():
        for step in span:
            live[step] += plan.tensors[index].nbytes
    return live


def _overlapping_pairs(spans: dict[int, range]) -> int:
    stops = sorted(span.stop for span in spans.values())
    return sum(n - bisect.bisect(stops, span.start) for n, span in enumerate(spans.values()))


def _reuse_equal_tensors(
    tensors: tuple[Tensor, ...], spans: dict[int, range]
) -> tuple[dict[int, int], dict[int, int]]:
    """Offsets and slots in one sweep: each tensor takes the place of a dead one of its size."""
    offsets: dict[int, int] = {}
    slots: dict[int, int] = {}
    dead: dict[object, list[int]] = defaultdict(list)
    dying = sorted(spans, key=lambda index: -spans[index].stop)
    end = 0

    def size_of(tensor: Tensor) -> object:
        return tensor.nbytes, tensor.width, tensor.height

    for index, span in spans.items():
        while spans[dying[-1]].stop <= span.start:
            dead[size_of(tensors[dying[-1]])].append(dying.pop())
        if free := dead[size_of(tensors[index])]:
            former = free.pop()
            offsets[index], slots[index] = offsets[former], slots[former]
        else:
            offsets[index], slots[index] = end, len(slots)
            end += round_up(tensors[index].arena_bytes, ARENA_ALIGNMENT)
    return offsets, slots


def _conflicts(spans: dict[int, range]) -> dict[int, list[int]]:
    conflicts: dict[int, list[int]] = {}
    live: list[int] = []
    for index, span in spans.items():
        live = [other for other in live if spans[other].stop > span.start]
        conflicts[index] = list(live)
        for other in live:
            conflicts[other].append(index)
        live.append(index)
    return conflicts


def _arena_offsets(tensors: tuple[Tensor, ...], conflicts: dict[int, list[int]]) -> dict[int, int]:
    """Largest first, each at the lowest offset that is free throughout its life."""
    placed: dict[int, tuple[int, int]] = {}
    for index in sorted(conflicts, key=lambda index: -tensors[index].arena_bytes):
        size, offset = round_up(tensors[index].arena_bytes, ARENA_ALIGNMENT), 0
        for start, end in sorted(placed[other] for other in conflicts[index] if other in placed):
            if offset + size <= start:
                break
            offset = max(offset, end)
        placed[index] = (offset, offset + size)
    return {index: start for index, (start, _) in placed.items()}


def _pool_slots(tensors: tuple[Tensor, ...], conflicts: dict[int, list[int]]) -> dict[int, int]:
    """Largest first, each in the first free slot that it fits."""
    owners: list[Tensor] = []
    slots: dict[int, int] = {}
    for index in sorted(conflicts, key=lambda index: -tensors[index].nbytes):
        taken = {slots[other] for other in conflicts[index] if other in slots}
        free = (
            s for s, owner in enumerate(owners) if s not in taken and _fits(tensors[index], owner)
        )
        slots[index] = next(free, len(owners))
        if slots[index] == len(owners):
            owners.append(tensors[index])
    return slots


def _fits(tensor: Tensor, owner: Tensor) -> bool:
    if not (tensor.is_image and owner.is_image):
        return tensor.is_image == owner.is_image
    # Kernels count on the zeros to the right of an image in this scope.
    if tensor.scope == "global.texture" and tensor.width != owner.width:
        return False
    same_format = tensor.storage == owner.storage
    return same_format and tensor.width <= owner.width and tensor.height <= owner.height
