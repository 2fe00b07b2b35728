"""Opens a photo's file with Pillow: its plug-ins, its limit on pixels, and its errors."""

import io
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from clmlc.errors import Error, InputError

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".hif", ".jfif", ".jpe", ".jpeg", ".jpg", ".mpo"}
    | {".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
MOST_PIXELS = 2**28
"""A phone's largest photo has 201 million, which is over Pillow's own limit."""
_NUMPY_MAGICS = (b"\x93NUMPY", b"PK")
_HEAD_BYTES = 64
_BRANDS = {
    "AVIF": {b"avif", b"avis"},
    "HEIF": {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1"},
}
"""The first match counts: an AVIF is a `mif1` too."""
_limit_lock = threading.Lock()


def is_photo(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def holds_photo(path: Path) -> bool:
    """By its content. Where that is unknown or cannot be read, by its suffix."""
    with suppress(OSError), path.open("rb") as stream:
        if (head := stream.read(_HEAD_BYTES)).startswith(_NUMPY_MAGICS):
            return False
        if _branded_format(head):
            return True
        if find_spec("PIL") and not is_photo(path):
            from PIL import Image

            try:
                with _own_limit(), Image.open(stream):
                    return True
            # Pillow raises errors of many types for what is no photo.
            except Exception as error:
                return _is_over_limit(error)
    return is_photo(path)


def require_pillow() -> None:
    if find_spec("PIL") is None:
        raise Error('Reading photos needs Pillow. In the checkout, run: pip install ".[photos]"')


@contextmanager
def opened(path: Path, content: bytes | None) -> Iterator[tuple["Image", Callable[[], None]]]:
    """The photo, not yet decoded, and a function that lets other threads open theirs.

    A photo that is over Pillow's own limit must be decoded before that is called.
    """
    require_pillow()
    from PIL import Image, UnidentifiedImageError

    try:
        with (
            path.open("rb") if content is None else io.BytesIO(content) as stream,
            ExitStack() as turn,
        ):
            turn.enter_context(_own_limit())
            _load_plug_in(path, _branded_format(stream.read(_HEAD_BYTES)))
            yield Image.open(stream), turn.close
    except Error:
        raise
    # Pillow's decoders raise errors of many types for a damaged file.
    except Exception as error:
        reason, remedy = getattr(error, "strerror", None) or error, "Give a whole JPEG or PNG"
        if isinstance(error, UnidentifiedImageError):
            reason = "it is in no format that Pillow knows"
        elif _is_over_limit(error):
            reason, remedy = f"it is over the limit of {MOST_PIXELS:,} pixels", "Make it smaller"
        raise InputError(f"Cannot read the photo {path}: {reason}. {remedy}.") from error


@contextmanager
def _own_limit() -> Iterator[None]:
    """Pillow has one limit for the process. It warns above that, and refuses above twice that."""
    from PIL import Image

    with _limit_lock, warnings.catch_warnings():
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        before, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MOST_PIXELS
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = before


def _is_over_limit(error: Exception) -> bool:
    from PIL import Image

    return isinstance(error, Image.DecompressionBombWarning | Image.DecompressionBombError)


def _branded_format(head: bytes) -> str | None:
    """HEIF and AVIF start with a box that lists their brands."""
    if head[4:8] != b"ftyp":
        return None
    brands = {head[start : start + 4] for start in range(8, _HEAD_BYTES, 4)}
    return next((name for name, own in _BRANDS.items() if own & brands), None)


def _load_plug_in(path: Path, format: str | None) -> None:
    """A missing one is no fault of the photo's, so it is no InputError, which eval may skip."""
    from PIL import features

    if format == "AVIF" and "avif" not in features.get_supported_modules():
        raise Error(
            f"{path} is an AVIF photo, which this Pillow cannot read. "
            "Run: pip install --upgrade pillow"
        )
    if format == "HEIF":
        try:
            import pillow_heif
        except ImportError as error:
            raise Error(
                f"{path} is a HEIC photo, for which Pillow needs a plug-in. "
                "Run: pip install pillow-heif"
            ) from error
        pillow_heif.register_heif_opener()
