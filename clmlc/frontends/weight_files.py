"""Finds and reads the files in which a model keeps its weights."""

import os
from pathlib import Path

from clmlc.errors import ModelError


def weight_file(model: Path, location: str) -> Path:
    """Without links. It lies in the model's folder, or in that of the file that it links to.

    So in a Hugging Face cache both may be links into `blobs`.
    """
    folders = (model.parent.resolve(), model.resolve().parent)
    try:
        named = (folder / location for folder in folders)
        link = next(filter(os.path.lexists, named), folders[0] / location)
        found = Path(os.path.realpath(link))
    except (TypeError, ValueError):
        raise _unreadable(model, location, "that is no file's name") from None
    if os.path.isabs(location):
        raise _unreadable(model, location, "that path is absolute")
    if not (any(map(found.is_relative_to, folders)) or _is_shared_blob(link, found, model)):
        raise _unreadable(model, location, f"that leads outside, to {found}")
    if not os.path.isfile(found):
        raise _unreadable(model, location, "there is no such file")
    return found


def _is_shared_blob(link: Path, found: Path, model: Path) -> bool:
    """huggingface_hub makes a repository's large blobs links too, into the cache's own store."""
    if not (os.path.islink(link) and os.path.islink(model)):
        return False
    blobs, own = (Path(os.path.realpath((p.parent / p.readlink()).parent)) for p in (link, model))
    store = blobs.parent.parent / "blobs"
    is_store = os.path.isfile(store / ".huggingface-shared-blobs")
    return blobs == own and is_store and found.is_relative_to(store)


def read_weights(model: Path, location: str, offset: int | str, length: int | str | None) -> bytes:
    """With no length, up to the file's end."""
    try:
        with weight_file(model, location).open("rb") as stream:
            size, start = os.fstat(stream.fileno()).st_size, int(offset)
            count = size - start if length is None else int(length)
            if not 0 <= start <= start + count <= size:
                raise ValueError(f"its {size:,} bytes do not hold {count:,} from {start:,} on")
            stream.seek(start)
            return stream.read(count)
    except (OSError, ValueError) as error:
        raise _unreadable(model, location, getattr(error, "strerror", error)) from error


def _unreadable(model: Path, location: str, reason: object) -> ModelError:
    return ModelError(
        f"Cannot read the weights that {model} keeps in {location!r}: {reason}. "
        "They must lie, whole, in the model's own folder. Copy or download them there."
    )
