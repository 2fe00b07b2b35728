"""Spreads an evaluation over a cluster, in shards of a few photos each."""

import math
import pickle
import secrets
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from clmlc.cluster import Cluster
from clmlc.evaluation.classifier import Classifier
from clmlc.evaluation.dataset import Sample
from clmlc.evaluation.report import Scored
from clmlc.evaluation.scoring import Outcome, Photo, Scorer
from clmlc.plan import Artifact, artifact

_PHOTOS_A_SHARD = 32
_SHARDS_A_WORKER = 4
"""Under way at once, which bounds the photos in memory."""

_scorers: dict[str, Scorer] = {}
"""On a worker, that of the latest evaluation."""
_device_lock = threading.Lock()


def score_on(
    cluster: Cluster,
    classifier: Classifier,
    samples: Sequence[Sample],
    device: str | None,
    workers: int,
) -> Iterator[Scored]:
    """In the order of `samples`. Workers need neither the model's file nor the photos'."""
    token, packed = secrets.token_hex(), cluster.share(_pack(classifier))
    most_pending = len(cluster.workers()) * _SHARDS_A_WORKER
    photos = min(_PHOTOS_A_SHARD, len(samples) / most_pending)
    size = math.ceil(photos / classifier.batch) * classifier.batch
    pending: deque[tuple[Sequence[Sample], Any]] = deque()

    def collect() -> Iterator[Scored]:
        shard, future = pending.popleft()
        worker, outcomes = cluster.result(future)
        return ((s, outcome, worker) for s, outcome in zip(shard, outcomes, strict=True))

    for start in range(0, len(samples), size):
        shard = samples[start : start + size]
        files = pickle.dumps([(str(sample.path), _content(sample.path)) for sample in shard])
        pending.append((shard, cluster.submit(_score, token, packed, files, device, workers)))
        while len(pending) >= len(cluster.workers()) * _SHARDS_A_WORKER:
            yield from collect()
    while pending:
        yield from collect()


def _content(path: Path) -> bytes | str:
    try:
        return path.read_bytes()
    except OSError as error:
        return f"Cannot read the photo {path}: {error.strerror}. Check the path."


def _pack(classifier: Classifier) -> bytes:
    plans = (classifier.plan, classifier.reference)
    files = [plan and artifact.to_bytes(Artifact.of(plan)) for plan in plans]
    return pickle.dumps((files, classifier.pipeline, classifier.on_device))


def _unpack(packed: bytes) -> Classifier:
    files, pipeline, on_device = pickle.loads(packed)
    plan, reference = (file and artifact.decode(file, "The model").first for file in files)
    return Classifier(plan, reference, pipeline, on_device)


def _score(
    token: str, packed: bytes, files: bytes, device: str | None, workers: int
) -> tuple[str, list[Outcome]]:
    from distributed import get_worker

    contents = pickle.loads(files)
    photos: list[Photo] = [(Path(name), c) for name, c in contents if isinstance(c, bytes)]
    with _device_lock:
        if token not in _scorers:
            _scorers.clear()
            _scorers[token] = Scorer(_unpack(packed), device)
        scorer = _scorers[token]
        scored = iter(list(scorer.score(photos, workers)))
    outcomes = [next(scored) if isinstance(c, bytes) else Outcome(problem=c) for _, c in contents]
    return f"{scorer.device} at {get_worker().address}", outcomes
