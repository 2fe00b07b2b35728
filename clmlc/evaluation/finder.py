"""Finds the photo that a cell of a label file names."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from clmlc.evaluation.lines import plain
from clmlc.photos.files import SUFFIXES

SPLITS = ("val", "validation", "valid", "test", "train")


class Finder:
    """Finds a photo by its path in `folders`, or else among `photos` by the end of its path, in
    any case, with or without its suffix."""

    def __init__(self, folders: Sequence[Path], photos: Sequence[Path]) -> None:
        self._folders, self._photos = folders, set(photos)
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        for photo in photos:
            for name in {photo.name, photo.stem}:
                self._by_name[_parts(name)[-1]].append(photo)

    def knows(self, cell: str) -> bool:
        """Whether it is meant as a photo's name, even of one that is missing."""
        return has_suffix(cell) or _parts(cell)[-1] in self._by_name

    def occurs_in(self, text: str) -> bool:
        return bool(text) and any(map(self.knows, re.split(r'[\s",;|]', text)))

    def find(self, cell: str) -> list[Path]:
        *given, name = _parts(cell)
        namesakes = self._by_name.get(name, [])
        for path in (folder / cell.replace("\\", "/") for folder in self._folders):
            if path in self._photos:
                return [path]
            if os.path.isfile(path):
                same = (photo for photo in namesakes if photo.exists() and photo.samefile(path))
                return [next(same, path.resolve())]

        def fits(photo: Path) -> bool:
            # What lies above the photos' folder may be another machine's, but no other split.
            own = _parts(str(photo.absolute()))[:-1]
            depth = len(photo.relative_to(self._folders[0]).parts) - 1
            compared = given[::-1][: max(depth, not PureWindowsPath(cell).anchor)]
            return compared == own[::-1][: len(compared)] and set(given) & set(SPLITS) <= set(own)

        return list(filter(fits, namesakes))


def has_suffix(cell: str) -> bool:
    return os.path.splitext(cell)[1].lower() in SUFFIXES


def _parts(name: str) -> list[str]:
    return re.split(r"[/\\]+", plain(name).casefold())
