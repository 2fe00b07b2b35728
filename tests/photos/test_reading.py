"""A phone's photos: huge ones, and HEIC."""

import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps, features
from typer.testing import CliRunner

import clmlc
from clmlc.cli import app
from clmlc.photos import frames
from clmlc.preprocess.models import resolve
from clmlc.preprocess.parsing import as_pipeline
from clmlc.testing import assert_close
from tests.support.photos import (
    evaluate,
    photo,
    resized_and_cropped,
    save_classifier,
    scores,
    totals,
    write_photos,
)
from tests.support.processes import run_cli
from tests.support.sweeps import covering

pytestmark = pytest.mark.filterwarnings("error::PIL.Image.DecompressionBombWarning")
_ORIENTATION = 0x112


def run_on(folder, name, *flags):
    model, output = save_classifier(folder / "m.onnx"), folder / "out.npy"
    arguments = ["run", model, "--preprocess", "imagenet", "-i", folder / name, "-o", output]
    CliRunner().invoke(app, [*map(str, arguments), *flags], catch_exceptions=False)
    return np.load(output)[0]


def test_200_megapixels(tmp_path, rng):
    small = photo(rng).convert("L").resize((160, 120))
    small.resize((16320, 12240), Image.Resampling.NEAREST).save(tmp_path / "phone", "JPEG")
    limit = Image.MAX_IMAGE_PIXELS
    assert_close(run_on(tmp_path, "phone"), scores(small.convert("RGB")), 2e-2)
    assert limit == Image.MAX_IMAGE_PIXELS
    assert frames.read_photo(tmp_path / "phone", side=224).size == (2040, 1530)


@covering(
    ("text", ["imagenet", "resize=letterbox", "method=cubic", "antialias=false", "resize=none"]),
    ("orientation", [1, 3, 6]),
)
def test_a_smaller_scale_gives_the_same_frame(tmp_path, rng, monkeypatch, orientation, text):
    exif, path = Image.Exif(), tmp_path / "p.jpg"
    exif[_ORIENTATION] = orientation
    grain = rng.integers(-30, 30, (1001, 1499, 3))
    pixels = np.asarray(photo(rng).resize((1499, 1001))) * 0.7 + 40 + grain
    Image.fromarray(pixels.astype(np.uint8)).save(path, exif=exif)
    x = clmlc.ir.var("x", (1, 3, 35, 35))
    pipeline = resolve(as_pipeline(text), clmlc.ir.Function([x], x))
    with Image.open(path) as image:
        whole = ImageOps.exif_transpose(image)
    monkeypatch.setattr(frames, "HUGE_PIXELS", 10**6)
    read = frames.read_photo(path, None, frames.side_for(pipeline))
    assert min(read.size) == (1001 if text in ("antialias=false", "resize=none") else 251)
    actual, expected = (frames.frame_inputs(each, pipeline)["x"] for each in (read, whole))
    assert np.abs(actual.astype(int) - expected).max() <= 2
    assert np.abs(actual.astype(int) - expected).mean() < 0.5
    if text == "imagenet":
        assert (
            np.abs(actual[2:-3, 2:-3].astype(int) - resized_and_cropped(whole, 40, 35)).max() <= 2
        )


@pytest.mark.parametrize("suffix", ["png", "tiff", "webp"])
def test_pillows_own_limit_neither_counts_nor_changes(tmp_path, rng, monkeypatch, suffix):
    image = photo(rng)
    image.save(tmp_path / f"p.{suffix}", lossless=True)
    expected = scores(image)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    monkeypatch.setattr(frames, "HUGE_PIXELS", 10)
    assert_close(run_on(tmp_path, f"p.{suffix}"), expected, 1e-5)
    assert Image.MAX_IMAGE_PIXELS == 10


@pytest.mark.parametrize(("side", "name"), [(16385, "bomb.png"), (2**20, "bomb")])
def test_a_bomb_is_refused_by_its_header(tmp_path, side, name):
    Image.new("RGB", (1, 1)).save(tmp_path / name, "PNG")
    content = bytearray((tmp_path / name).read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / name).write_bytes(content)
    limit = Image.MAX_IMAGE_PIXELS
    with pytest.raises(clmlc.InputError, match="over the limit of 268,435,456 pixels"):
        run_on(tmp_path, name)
    assert limit == Image.MAX_IMAGE_PIXELS


def save_heic(image, path, **options):
    import pillow_heif

    pillow_heif.from_pillow(image).save(
        path, quality=-1, chroma=444, matrix_coefficients=0, **options
    )


@pytest.mark.parametrize("name", ["p.HEIC", "p.jpg", "p"])
def test_heic_names_its_plug_in(tmp_path, rng, monkeypatch, name):
    save_heic(photo(rng), tmp_path / name)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(clmlc.Error, match="pip install pillow-heif"):
        run_on(tmp_path, name)


def test_heic_loads_once_the_plug_in_is_installed(tmp_path, rng):
    """In a new process, where nothing else has registered it."""
    image, exif = photo(rng).resize((40, 24)), Image.Exif()
    exif[_ORIENTATION] = 6
    save_heic(image, tmp_path / "p", exif=exif.tobytes())
    model = save_classifier(tmp_path / "m.onnx")
    ran = run_cli("run", model, "--preprocess", "imagenet", "-i", "p", "-o", "y.npy", cwd=tmp_path)
    assert (ran.returncode, ran.stderr) == (0, "")
    assert_close(np.load(tmp_path / "y.npy")[0], scores(image.rotate(-90, expand=True)), 2e-2)


def test_eval_scores_heic_or_stops(tmp_path, monkeypatch):
    ranks, model = write_photos(tmp_path / "set", 4), save_classifier(tmp_path / "m.onnx")
    for path, suffix in zip(ranks, (".heic", ".HEIF", ".hif"), strict=False):
        save_heic(frames.read_photo(path), path.with_suffix(suffix))
        path.unlink()
    assert totals(ranks.values()).items() <= evaluate(model, tmp_path / "set").items()
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(clmlc.Error, match="pip install pillow-heif"):
        evaluate(model, tmp_path / "set", "--skip-broken")


def test_avif_loads_or_asks_for_a_newer_pillow(tmp_path, rng, monkeypatch):
    image = photo(rng)
    image.save(tmp_path / "p.heic", "AVIF", quality=100, subsampling="4:4:4")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    assert_close(run_on(tmp_path, "p.heic"), scores(image), 2e-2)
    monkeypatch.setattr(features, "get_supported_modules", list)
    with pytest.raises(clmlc.Error, match=r"AVIF.*pip install --upgrade pillow"):
        run_on(tmp_path, "p.heic")
