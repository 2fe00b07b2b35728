"""Finds the photos of a data set and their classes, and picks those that one run takes."""

import os
import random
from collections.abc import Sequence
from pathlib import Path

from attrs import frozen

from clmlc.errors import InputError, OptionError
from clmlc.evaluation.finder import SPLITS, Finder
from clmlc.evaluation.labels import NoPhotosError, read_labels
from clmlc.photos.files import is_photo

_LABEL_SUFFIXES = (".csv", ".tsv", ".txt")
_LABEL_STEMS = ("labels", "label", "annotations")
_REMEDY = "Put each in the folder of its class, or list those to score with --labels FILE."


@frozen
class Sample:
    path: Path
    label: str
    line: int = 0
    """In the table, if there is one."""


@frozen
class Dataset:
    samples: list[Sample]
    """In a fixed order."""
    classes: list[str]
    """Sorted, and with those that have no photo in this split."""
    table: Path | None
    lists: list[Path]
    """Files that are named as a table is, but name no photos."""
    unlisted: int
    """Photos that the table which the user chose leaves out."""


@frozen
class Selection:
    """The loader's options, applied in this order."""

    shuffle: bool = False
    seed: int | None = None
    num_shards: int | None = None
    shard_id: int | None = None
    num_samples: int | None = None
    """Of one shard."""

    def __attrs_post_init__(self) -> None:
        if self.seed is not None and not self.shuffle:
            raise OptionError("--seed does nothing without --shuffle. Give both, or neither.")
        if (self.num_shards is None) != (self.shard_id is None) and self.num_shards != 1:
            raise OptionError("--num-shards and --shard-id go together. Give both.")
        if not 0 <= (self.shard_id or 0) < (shards := self.num_shards or 1):
            raise OptionError(f"--shard-id must be 0 to {shards - 1}, not {self.shard_id}.")

    def pick(self, samples: Sequence[Sample]) -> list[Sample]:
        order = list(samples)
        if self.shuffle:
            # Of the generator's methods, only random() is the same in every Python.
            draws = random.Random(self.seed or 0)
            order.sort(key=lambda _: draws.random())
        return order[self.shard_id or 0 :: self.num_shards or 1][: self.num_samples]


def find_samples(root: Path, split: str | None = None, labels: Path | None = None) -> Dataset:
    if root.is_file() and root.suffix.lower() in _LABEL_SUFFIXES and labels is None:
        root, labels = root.parent, root
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. Give one with a folder for each class.")
    folder = _split_folder(root, split, has_labels=labels is not None)
    name = split or ("val" if folder == root else folder.name)
    stems = [f"{name}{end}".lower() for end in ("", "_labels", "_annotations")]
    files = [labels] if labels else _named(folder, stems) or _named(root, stems)
    is_split = folder == root and any(path.stem.lower() in stems for path in files)
    no_split = split is not None and not (root / split).is_dir()
    if no_split and not is_split:
        known = ", ".join(path.name for path in _folders_in(root)[:8]) or "no folders"
        raise InputError(f"{root} has no split {split!r}. It has: {known}.")
    photos, tables, lists = _photos_in(folder), {}, []
    for path in files or _named(folder, _LABEL_STEMS):
        try:
            tables[path] = read_labels(path, Finder([folder, root, path.parent], photos))
        except NoPhotosError:
            if labels or no_split or all(photo.parent == folder for photo in photos):
                raise
            lists.append(path)
    if len(tables) > 1:
        raise InputError(f"Choose {' or '.join(map(str, tables))} with --labels.")
    if table := next(iter(tables), None):
        rows, classes = tables[table], {label for label, _ in tables[table].values()}
        # One table may list every split.
        if folder != root:
            inside = {folder, folder.resolve()}
            rows = {path: row for path, row in rows.items() if inside & set(path.parents)}
    else:
        rows = {p: (p.relative_to(folder).parts[0], 0) for p in photos if p.parent != folder}
        # An empty folder is a class with no samples; one of other files is not a class.
        classes = {label for label, _ in rows.values()}
        classes |= {path.name for path in _folders_in(folder) if not _entries(path)}
    if not rows:
        raise InputError(f"{folder} has no photos in {table or 'class folders'}. {_REMEDY}")
    unlisted = [photo for photo in photos if photo not in rows]
    if unlisted and not (table and (labels or is_split)):
        raise InputError(
            f"{len(unlisted)} of {len(photos)} photos, such as {unlisted[0]}, are not in "
            f"{table or 'a class folder'}. {_REMEDY}"
        )
    real = {parent: parent.resolve() for parent in {path.parent for path in rows}}
    seen: dict[Path, Path] = {}
    for path in rows:
        if (other := seen.setdefault(real[path.parent] / path.name, path)) != path:
            raise InputError(f"{path} is {other} again, through a link. Keep one.")
    samples = [Sample(path, *row) for path, row in rows.items()]
    return Dataset(samples, sorted(classes), table, lists, len(unlisted))


def _split_folder(root: Path, split: str | None, has_labels: bool) -> Path:
    if split is not None:
        return root / split if (root / split).is_dir() else root
    folders = {path.name.lower(): path for path in _folders_in(root)}
    splits = [folders[name] for name in SPLITS if name in folders]
    # A class may be called "train" too, but then it has no folders, and stands among others.
    if not ("val" in folders or len(splits) == len(folders) > 0 or any(map(_folders_in, splits))):
        return root
    if splits[0].name.lower().startswith("val") or len(folders) == 1:
        return splits[0]
    if has_labels:
        return root
    listed = " or ".join(path.name for path in splits)
    raise InputError(f"{root} has no split val. Choose {listed} with --split, or all with '.'.")


def _named(folder: Path, stems: Sequence[str]) -> list[Path]:
    tables = (path for path in _entries(folder) if path.suffix.lower() in _LABEL_SUFFIXES)
    return [path for path in tables if path.stem.lower() in stems]


def _entries(folder: Path) -> list[Path]:
    """Without what file managers and archivers leave behind."""
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}. Check its rights.") from error
    return [folder / name for name in names if not name.startswith((".", "__MAC", "@eaDir"))]


def _folders_in(folder: Path) -> list[Path]:
    return [path for path in _entries(folder) if not is_photo(path) and path.is_dir()]


def _photos_in(folder: Path, above: frozenset[Path] = frozenset()) -> list[Path]:
    if (real := folder.resolve()) in above:
        return []
    nested = (path for inner in _folders_in(folder) for path in _photos_in(inner, above | {real}))
    return [*filter(is_photo, _entries(folder)), *nested]
