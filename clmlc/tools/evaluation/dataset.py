"""Finds the photos of a data set and their classes, and picks those that one run takes."""

import os
import random
from collections.abc import Sequence
from pathlib import Path

from attrs import frozen

from clmlc.errors import InputError, OptionError
from clmlc.tools.evaluation.labels import NoPhotosError, read_labels
from clmlc.tools.photos import is_photo

_SPLITS = ("val", "validation", "valid", "test", "train")
_LABEL_SUFFIXES = (".csv", ".tsv", ".txt")
_LABEL_STEMS = ["labels", "label", "annotations"]


@frozen
class Sample:
    path: Path
    label: int


@frozen
class Selection:
    """The loader's options, applied in this order."""

    shuffle: bool = False
    seed: int = 0
    num_shards: int | None = None
    shard_id: int | None = None
    num_samples: int | None = None
    """Of one shard."""

    def __attrs_post_init__(self) -> None:
        if (self.num_shards is None) != (self.shard_id is None) and self.num_shards != 1:
            raise OptionError("--num-shards and --shard-id go together. Give both.")
        if not 0 <= (self.shard_id or 0) < (shards := self.num_shards or 1):
            raise OptionError(f"--shard-id must be 0 to {shards - 1}, not {self.shard_id}.")

    def pick(self, samples: Sequence[Sample]) -> list[Sample]:
        order = list(samples)
        if self.shuffle:
            # Of the generator's methods, only random() is the same in every Python.
            draws = random.Random(self.seed)
            order.sort(key=lambda _: draws.random())
        return order[self.shard_id or 0 :: self.num_shards or 1][: self.num_samples]


def find_samples(
    root: Path, split: str | None = None, labels: Path | None = None
) -> tuple[list[Sample], int | None]:
    """The samples in a fixed order, and the number of classes if those are numbered by name."""
    if root.is_file() and root.suffix.lower() in _LABEL_SUFFIXES and labels is None:
        root, labels = root.parent, root
    if not root.is_dir():
        raise InputError(
            f"{root} is not a folder. Give one with a folder of photos for each class."
        )
    folder = _split_folder(root, split, has_labels=labels is not None)
    classes = {path.name: _photos_in(path) for path in _folders_in(folder)}
    if table := labels or _label_file(root, folder, split):
        photos = [path for path in _entries(folder) if is_photo(path)]
        photos += [path for paths in classes.values() for path in paths]
        try:
            rows = read_labels(table, list(dict.fromkeys([folder, root, table.parent])), photos)
            # One table may list every split.
            inside = [row for row in rows if folder == root or row[0].is_relative_to(folder)]
            return _numbered(inside or rows, [name for _, name in rows])
        except NoPhotosError:
            if labels or not any(classes.values()):
                raise
    if split is not None and folder == root:
        known = ", ".join(list(classes)[:8]) or "no folders"
        raise InputError(f"{root} has no split {split!r}. It has: {known}.")
    rows = [(path, name) for name, paths in classes.items() for path in paths]
    if not rows:
        raise InputError(
            f"{folder} has no photos in class folders. Put each class in a folder of its own, or "
            "give a file of names and classes with --labels."
        )
    # An empty folder is a class with no samples; one of other files is not a class.
    names = [name for name, paths in classes.items() if paths or not _entries(folder / name)]
    return _numbered(rows, names)


def _numbered(rows: list[tuple[Path, str]], names: list[str]) -> tuple[list[Sample], int | None]:
    used = {name for _, name in rows}
    if all(name.isdecimal() for name in used):
        return [Sample(path, int(name)) for path, name in rows], None
    numbers = {name: number for number, name in enumerate(sorted(set(names)))}
    return [Sample(path, numbers[name]) for path, name in rows], len(numbers)


def _split_folder(root: Path, split: str | None, has_labels: bool) -> Path:
    if split is not None:
        return root / split if (root / split).is_dir() else root
    folders = {path.name.lower(): path for path in _folders_in(root)}
    splits = [folders[name] for name in _SPLITS if name in folders]
    # A class may be called "train" too, but then it has no folders, and stands among others.
    if not splits or not (len(splits) == len(folders) or any(map(_folders_in, splits))):
        return root
    if splits[0].name.lower().startswith("val") or len(splits) == 1:
        return splits[0]
    if has_labels:
        return root
    listed = " or ".join(path.name for path in splits)
    raise InputError(f"{root} has several splits. Choose {listed} with --split.")


def _label_file(root: Path, folder: Path, split: str | None) -> Path | None:
    split = split or (None if folder == root else folder.name)
    places = [(folder, _LABEL_STEMS)] if split is None or folder != root else []
    stems = [f"{split or 'val'}{end}".lower() for end in ("", "_labels", "_annotations")]
    for place, wanted in [*places, (folder, stems), (root, stems)]:
        for path in _entries(place):
            if path.stem.lower() in wanted and path.suffix.lower() in _LABEL_SUFFIXES:
                return path
    return None


def _entries(folder: Path) -> list[Path]:
    """Without what file managers and archivers leave behind."""
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}. Check its rights.") from error
    return [folder / name for name in names if not name.startswith((".", "__", "@eaDir"))]


def _folders_in(folder: Path) -> list[Path]:
    return [path for path in _entries(folder) if not is_photo(path) and path.is_dir()]


def _photos_in(folder: Path, above: frozenset[Path] = frozenset()) -> list[Path]:
    if (real := folder.resolve()) in above:
        return []
    nested = (path for inner in _folders_in(folder) for path in _photos_in(inner, above | {real}))
    return [*filter(is_photo, _entries(folder)), *nested]
