import io

import numpy as np
import pytest
from PIL import Image, ImageCms

import dar
from dar.images import open_picture, picture_bytes
from tests.support import noise_picture, pixels

UPRIGHT = noise_picture(16, 24)
TURN = Image.Transpose
# What a camera stores for each EXIF orientation.
STORED = {
    2: TURN.FLIP_LEFT_RIGHT,
    3: TURN.ROTATE_180,
    4: TURN.FLIP_TOP_BOTTOM,
    5: TURN.TRANSPOSE,
    6: TURN.ROTATE_90,
    7: TURN.TRANSVERSE,
    8: TURN.ROTATE_270,
}


def seen(path):
    """By the generator; the judge must see the same."""
    picture = open_picture(path)
    assert picture.mode == "RGB"
    for as_png in (False, True):
        assert np.array_equal(pixels(Image.open(io.BytesIO(picture_bytes(path, as_png=as_png)[0]))), pixels(picture))
    return pixels(picture)


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "tiff"])
@pytest.mark.parametrize("orientation", STORED)
def test_every_orientation_comes_out_upright(tmp_path, orientation, suffix):
    exif, path = Image.Exif(), tmp_path / f"photo.{suffix}"
    exif[274] = orientation
    options = {"jpg": {"quality": 100, "subsampling": 0}, "webp": {"lossless": True}}.get(suffix, {})
    UPRIGHT.transpose(STORED[orientation]).save(path, exif=exif, **options)
    assert abs(seen(path) - pixels(UPRIGHT)).max() <= (5 if suffix == "jpg" else 0)


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "options", "shown"),
    [
        ("RGBA", (0, 0, 0, 0), "png", {}, (255, 255, 255)),
        ("RGBA", (255, 0, 0, 102), "png", {}, (255, 153, 153)),
        ("LA", (0, 0), "png", {}, (255, 255, 255)),
        ("P", (0, 0, 0), "png", {"transparency": 0}, (255, 255, 255)),
        ("P", (0, 0, 0), "gif", {"transparency": 0}, (255, 255, 255)),
        ("RGB", (0, 0, 0), "png", {"transparency": (0, 0, 0)}, (255, 255, 255)),
        ("P", (9, 8, 7), "png", {}, (9, 8, 7)),
        ("1", 1, "png", {}, (255, 255, 255)),
        ("L", 77, "jpg", {}, (77, 77, 77)),
        ("I;16", 100 * 257, "png", {}, (100, 100, 100)),
        ("I;16", 0, "png", {"transparency": 0}, (255, 255, 255)),
        ("I;16B", 100 * 257, "tiff", {}, (100, 100, 100)),
        ("F", 0.4, "tiff", {}, (102, 102, 102)),
        ("CMYK", (0, 255, 255, 0), "jpg", {}, (255, 0, 0)),
        ("CMYK", (0, 255, 255, 0), "jpg", {"icc_profile": b"broken"}, (255, 0, 0)),
    ],
)
def test_every_mode_looks_as_in_a_viewer(tmp_path, mode, colour, suffix, options, shown):
    Image.new(mode, (8, 8), colour).save(tmp_path / f"picture.{suffix}", **options)
    assert (seen(tmp_path / f"picture.{suffix}") == shown).all()


def test_lab_is_converted_through_its_profile(tmp_path):
    profiles = ImageCms.createProfile("sRGB"), ImageCms.createProfile("LAB")
    ImageCms.profileToProfile(Image.new("RGB", (4, 4), (200, 80, 60)), *profiles, outputMode="LAB").save(
        tmp_path / "a.tif"
    )
    assert abs(seen(tmp_path / "a.tif") - (200, 80, 60)).max() <= 2


def test_a_plain_file_is_uploaded_untouched_and_labelled_by_its_content(tmp_path):
    UPRIGHT.save(tmp_path / "really-a-jpeg.png", "JPEG")
    assert picture_bytes(tmp_path / "really-a-jpeg.png") == (
        (tmp_path / "really-a-jpeg.png").read_bytes(),
        "image/jpeg",
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "no such file"),
        (lambda path: path.mkdir(), "cannot be read"),
        (lambda path: path.touch(), "empty"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "not a picture"),
        (lambda path: UPRIGHT.save(path, "EPS"), "not a picture"),
        (lambda path: UPRIGHT.save(path) or path.write_bytes(path.read_bytes()[:300]), "damaged"),
        (lambda path: Image.new("1", (9000, 8900)).save(path), "80 megapixels"),
        (lambda path: Image.new("1", (14_000, 14_000)).save(path), "80 megapixels"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, make, message):
    make(tmp_path / "bad.png")
    with pytest.raises(dar.DARError, match=rf"bad\.png: .*{message}"):
        open_picture(tmp_path / "bad.png")
