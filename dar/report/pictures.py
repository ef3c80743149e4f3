"""Pictures as the page holds them."""

import base64
import io
from typing import Any

from PIL import Image

_LOSSLESS_UP_TO = 96  # Pixels a side. Such pictures are shown enlarged, where compression would show.

Json = dict[str, Any]


def embedded(image: Image.Image) -> Json:
    buffer = io.BytesIO()
    tiny = max(image.size) <= _LOSSLESS_UP_TO
    image.save(buffer, "WEBP", lossless=tiny, quality=65, method=2)
    return {"src": data_url("image/webp", buffer.getvalue()), "tiny": tiny}


def data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
