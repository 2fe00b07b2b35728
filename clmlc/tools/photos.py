"""Reads photos, and fits them to a pipeline's frames on the host. Needs Pillow."""

import io
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from clmlc.errors import Error, InputError
from clmlc.graph import Array
from clmlc.ops.frames import Rescale
from clmlc.preprocess.geometry import natural_frame, place
from clmlc.preprocess.pipeline import Pipeline

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpe", ".jpeg", ".jpg", ".mpo"}
    | {".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
_NUMPY_MAGICS = (b"\x93NUMPY", b"PK")


def is_photo(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def holds_photo(path: Path) -> bool:
    """By its content. Where that is unknown or cannot be read, by its suffix."""
    with suppress(OSError), path.open("rb") as stream:
        if stream.read(8).startswith(_NUMPY_MAGICS):
            return False
        if find_spec("PIL") and not is_photo(path):
            from PIL import Image

            # Pillow raises errors of many types for what is no photo.
            with suppress(Exception), Image.open(stream):
                return True
    return is_photo(path)


def require_pillow() -> None:
    if find_spec("PIL") is None:
        raise Error('Reading photos needs Pillow. In the checkout, run: pip install ".[photos]"')


def read_photo(path: Path, content: bytes | None = None) -> "Image":
    """The photo upright and in RGB, from `content` if that has been read already."""
    require_pillow()
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with Image.open(path if content is None else io.BytesIO(content)) as opened:
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith(("I", "F")):
                has_16_bits = image.mode.startswith("I;16") or opened.format in ("PNG", "PPM")
                image = Image.fromarray(_grey_levels(np.asarray(image), has_16_bits))
            image.info.pop("transparency", None)
            return image.convert("RGB")
    # Pillow's decoders raise errors of many types for a damaged file.
    except Exception as error:
        reason = getattr(error, "strerror", None) or error
        if isinstance(error, UnidentifiedImageError):
            reason = "it is in no format that Pillow knows"
        raise InputError(
            f"Cannot read the photo {path}: {reason}. Give a whole JPEG or PNG."
        ) from error


def _grey_levels(samples: Array, has_16_bits: bool) -> Array:
    """Pillow would clip them at 255, and turn a picture of fractions black."""
    if has_16_bits and samples.dtype.kind != "f":
        return (samples >> 8).astype(np.uint8)
    if not (samples.min() >= 0 and 1 < samples.max() <= 255):
        raise ValueError("its 32-bit greys do not run from 0 to 255, so their range is unknown")
    return samples.astype(np.uint8)


def frame_inputs(photo: "Image", pipeline: Pipeline) -> dict[str, Array]:
    """One frame's share of each input of a settled pipeline, with no batch axis."""
    assert pipeline.frame and pipeline.input
    height, width = pipeline.frame
    inputs = {pipeline.input: _encoded(_fitted(photo, pipeline), pipeline.format)}
    if pipeline.box:
        inputs["box"] = np.array([0, 0, width, height], np.int32)
    if pipeline.mirror:
        inputs["mirror"] = np.array(False)
    return inputs


def _fitted(photo: "Image", pipeline: Pipeline) -> "Image":
    """Resizes as the pipeline would, so that on a frame of the natural size nothing is lost."""
    from PIL import Image

    frame, resize, size = pipeline.frame, pipeline.resize, pipeline.size
    assert frame and size
    if (photo.height, photo.width) == frame:
        return photo
    # A crop that keeps the photo's proportions needs the whole frame covered.
    to_frame = 1.0 if isinstance(resize, int | float) else "stretch"
    rows, columns = place(
        (photo.height, photo.width), resize if isinstance(resize, str) else to_frame, frame
    )
    if frame == natural_frame(resize, size) and isinstance(resize, int | float):
        # Halving two margins in turn can round differently from halving their sum.
        whole = place((photo.height, photo.width), resize, size)
        within = place(frame, resize, size)
        top, left = (a.kept.start - b.kept.start for a, b in zip(whole, within, strict=True))
    else:
        top, left = rows.kept.start - rows.bars[0], columns.kept.start - columns.bars[0]
    fitted = Image.new("RGB", frame[::-1], (pipeline.fill,) * 3)
    fitted.paste(_resized(photo, rows.resized, columns.resized, pipeline), (-left, -top))
    return fitted


def _resized(photo: "Image", height: int, width: int, pipeline: Pipeline) -> "Image":
    from PIL import Image

    filters = {"linear": Image.Resampling.BILINEAR, "cubic": Image.Resampling.BICUBIC}
    if pipeline.antialias:
        return photo.resize((width, height), filters[pipeline.method])
    # Pillow always antialiases.
    pixels = np.asarray(photo)[None]
    for axis, size in ((2, width), (1, height)):
        rescale = Rescale(axis, size, range(size), pipeline.method, antialias=False)
        pixels = np.asarray(rescale.reference(pixels), np.uint8)
    return Image.fromarray(pixels[0])


def _encoded(image: "Image", format: str) -> Array:
    if not format.startswith("nv21"):
        pixels = np.asarray(image.convert("RGBA") if format == "rgba" else image)
        return pixels[..., ::-1] if format == "bgr" else pixels
    ycc = image.convert("YCbCr")
    luma = np.asarray(ycc, np.float32)[..., 0]
    chroma = np.asarray(ycc.reduce(2), np.float32)[..., :0:-1].reshape(-1, image.width)
    if format == "nv21_video":
        luma, chroma = luma * (219 / 255) + 16, (chroma - 128) * (224 / 255) + 128
    return np.rint(np.concatenate([luma, chroma])).astype(np.uint8)
