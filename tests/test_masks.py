import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from dar.errors import InputError
from dar.masks import area_mean, read_mask

MASK = np.kron([[1, 0, 0], [1, 1, 0]], np.ones((8, 8))).astype(np.uint8)
GREY = Image.fromarray(MASK * 255)


def cut_out(mode):
    """A dark subject on a transparent background."""
    picture = Image.new(mode, GREY.size)
    picture.putalpha(GREY)
    return picture


def turned():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return GREY.transpose(Image.Transpose.ROTATE_90), {"exif": exif}


FILES = {
    "one bit.png": (GREY.convert("1"), {}),
    "labels.png": (Image.fromarray(MASK), {}),
    "palette.gif": (GREY.convert("P"), {}),
    "colour.bmp": (GREY.convert("RGB"), {}),
    "opaque.png": (GREY.convert("RGBA"), {}),
    "cut out.png": (cut_out("RGBA"), {}),
    "grey cut out.png": (cut_out("LA"), {}),
    "clear white.png": (Image.fromarray(255 - MASK * 255), {"transparency": 255}),
    "deep.png": (Image.fromarray(MASK.astype(np.uint16) * 65535), {}),
    "float.tiff": (Image.fromarray(MASK.astype(np.float32)), {}),
    "turned.png": turned(),
    "photo.jpg": (GREY, {"quality": 100}),
}
ARRAYS = {
    "bool": MASK.astype(bool),
    "zeros and ones": MASK,
    "bytes": MASK * 255,
    "lists": MASK.tolist(),
    "colour": np.asarray(GREY.convert("RGB")),
    "cut out": np.asarray(cut_out("RGBA")),
    "bfloat16": torch.tensor(MASK).bfloat16().requires_grad_(),
    "batch of one": torch.tensor(MASK).float()[None],
    "channels first": torch.tensor(MASK).float().expand(1, 3, -1, -1),
}


@pytest.mark.parametrize("name", FILES)
def test_a_mask_is_the_same_however_it_was_saved(name, tmp_path):
    picture, options = FILES[name]
    picture.save(tmp_path / name, **options)
    np.testing.assert_array_equal(read_mask(tmp_path / name), MASK)


@pytest.mark.parametrize("name", ARRAYS)
def test_a_mask_is_the_same_in_any_array(name):
    np.testing.assert_array_equal(read_mask(ARRAYS[name]), MASK)


@pytest.mark.parametrize("bad", [MASK * 2.0, MASK - 1.0, MASK * np.nan, np.ones(5), np.ones((6, 6, 6)), [[1], []], {}])
def test_what_is_no_mask_is_refused(bad):
    with pytest.raises(InputError, match=r"must lie from 0 to 1|must be a picture"):
        read_mask(bad)


@given(*[st.integers(1, 9)] * 4)
def test_a_token_gets_the_mean_over_its_area(height, width, rows, columns):
    mask = np.random.default_rng(0).random((height, width))
    wanted = np.kron(mask, np.ones((rows, columns))).reshape(rows, height, columns, width).mean(axis=(1, 3))
    np.testing.assert_allclose(area_mean(mask, (rows, columns)), wanted)
    assert (area_mean(np.ones((height, width)), (rows, columns)) == 1).all()
