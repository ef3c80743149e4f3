"""The one way to open a picture, so that the generator and the judge see the same pixels."""

import io
import os
import struct
from pathlib import Path

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from dar.errors import InputError

MAX_PIXELS = 80_000_000

# What cameras and editors save. Pillow's full list includes EPS, which runs an interpreter.
_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "JPEG2000", "PPM", "TGA", "PSD")
_DAMAGED = (OSError, SyntaxError, ValueError, EOFError, struct.error)

Picture = Image.Image | str | os.PathLike[str]


def open_picture(source: Picture) -> Image.Image:
    """The picture as a viewer shows it: upright, 8-bit RGB, transparency laid on white."""
    if isinstance(source, Image.Image):
        _check_size(source, "A picture")
        return _as_shown(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"A picture must be a PIL image or a path, not {type(source).__name__}.")
    with _open_file(Path(source)) as image:
        return _as_shown(image)


def picture_bytes(path: Path, *, as_png: bool = False) -> tuple[bytes, str]:
    """What to upload for `path`, and its media type. A plain RGB PNG goes untouched; so does a JPEG unless `as_png`."""
    with _open_file(path) as image:
        upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        plain = image.mode == "RGB" and upright and "transparency" not in image.info
        if plain and (image.format == "PNG" or (image.format == "JPEG" and not as_png)):
            return path.read_bytes(), Image.MIME[image.format]
        buffer = io.BytesIO()
        _as_shown(image).save(buffer, "PNG")
        return buffer.getvalue(), "image/png"


def _open_file(path: Path) -> Image.Image:
    """Decodes the whole file, so that a cut-off one fails here."""
    Image.init()
    image = None
    try:
        image = Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN])
        _check_size(image, str(path))
        image.load()
    except (*_DAMAGED, Image.DecompressionBombError) as error:
        if image is not None:
            image.close()
        if isinstance(error, InputError):
            raise
        raise InputError(f"{path}: {_why_unreadable(path, error)}") from error
    return image


def _why_unreadable(path: Path, error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        return "no such file."
    if isinstance(error, Image.DecompressionBombError):
        return f"over the limit of {MAX_PIXELS // 10**6} megapixels. Scale it down."
    if isinstance(error, UnidentifiedImageError):
        if path.stat().st_size == 0:
            return "the file is empty."
        return "not a picture in a known format. Save it as PNG or JPEG."
    if isinstance(error, OSError) and error.strerror:
        return f"cannot be read ({error.strerror})."
    return f"the picture is damaged ({error}). Save or download it again."


def _check_size(image: Image.Image, name: str) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise InputError(
            f"{name}: {image.width}x{image.height} is over the limit of {MAX_PIXELS // 10**6} megapixels. "
            "Scale it down."
        )


def _as_shown(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_eight_bits(image)
    elif image.mode in ("CMYK", "LAB"):
        image = _from_print_colours(image)
    elif image.mode == "La":
        image = image.convert("LA")
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        image = Image.new("RGB", layer.size, "white")
        image.paste(layer, mask=layer)
    shown = image.convert("RGB")
    shown.info = {}
    return shown


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow clips deep greyscale at 255, which turns nearly every pixel white."""
    import numpy as np

    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    # 32-bit files state no range, so take the smallest usual one that holds the data.
    ranges = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535, 2**31 - 1)
    white = next((top for top in ranges if values.max() <= top), values.max())
    grey = Image.fromarray((values / white * 255).round().clip(0, 255).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]).convert("L"))
    return grey


def _from_print_colours(image: Image.Image) -> Image.Image:
    from PIL import ImageCms

    if image.mode == "LAB":
        profile = ImageCms.createProfile("LAB")
    elif "icc_profile" in image.info:
        profile = io.BytesIO(image.info["icc_profile"])  # type: ignore[assignment]
    else:
        return image
    try:
        return ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    except ImageCms.PyCMSError:  # Viewers ignore a broken profile too.
        return image
