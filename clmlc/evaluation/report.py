"""Adds up the outcomes of an evaluation."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from attrs import frozen

from clmlc.errors import InputError
from clmlc.evaluation.dataset import Sample
from clmlc.evaluation.scoring import TOP, Outcome

Scored = tuple[Sample, Outcome, str]
"""The last is the name of the worker, whose time runs beside that of the others."""


@frozen
class Report:
    samples: int
    top1: float
    top5: float
    agreement: float | None
    """The share of photos whose best class is the float32 model's. None without that model."""
    float32_top1: float | None
    float32_top5: float | None
    images_per_second: float
    not_finite: int
    """Photos whose scores overflowed. They count as wrong."""
    broken: int
    broken_files: list[str]


def add_up(scored: Iterable[Scored], numbers: Mapping[str, int], multiple: int) -> Report:
    """Counts the greatest multiple of `multiple` among the photos that could be read."""
    rows = sorted(scored, key=lambda row: bool(row[1].problem))
    broken = [str(sample.path) for sample, outcome, _ in rows if outcome.problem]
    readable = len(rows) - len(broken)
    if not readable:
        raise InputError(f"None of the {len(rows)} photos can be read. Check the files.")
    if not (rows := rows[: readable - readable % multiple]):
        raise InputError(
            f"{readable} photos do not fill a batch of {multiple}. Leave --drop-remainder out."
        )
    seconds: dict[str, float] = defaultdict(float)
    for _, outcome, worker in rows:
        seconds[worker] += outcome.seconds
    labels = [numbers[sample.label] for sample, _, _ in rows]
    best = [outcome.best for _, outcome, _ in rows]
    exact = [outcome.reference for _, outcome, _ in rows if outcome.reference is not None]
    choices = [classes[0] if classes else None for classes in exact]
    return Report(
        samples=len(rows),
        top1=_share(labels, best, 1),
        top5=_share(labels, best, TOP),
        agreement=_share(choices, best, 1) if exact else None,
        float32_top1=_share(labels, exact, 1) if exact else None,
        float32_top5=_share(labels, exact, TOP) if exact else None,
        images_per_second=len(rows) / max(seconds.values()),
        not_finite=best.count(()),
        broken=len(broken),
        broken_files=broken,
    )


def _share(wanted: Sequence[int | None], ranked: Sequence[tuple[int, ...]], top: int) -> float:
    return sum(one in row[:top] for one, row in zip(wanted, ranked, strict=True)) / len(wanted)
