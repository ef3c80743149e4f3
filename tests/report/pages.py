"""Making what a page shows, and reading it back."""

import base64
import io
import json
import re

import numpy as np
from PIL import Image

from dar.trace import RECORD, TRACE_SUFFIX, ReferenceMap, Trace
from dar.trace.storage import Contents

MARKUP = "</script><!--<img src=x onerror=\"document.title='changed'\">&amp; {{ 1 }}"
OTHER = "<b>$dar$ &amp;"


def add_trace(picture, masses=(0.25, 0.75), weight=1.1):
    """Each reference's mass is spread evenly over its tokens. The references have 40 % of all attention, then 60 %."""
    records = np.zeros(len(masses), RECORD)
    records["image"] = range(len(masses))
    for when, share in (("before", 0.4), ("after", 0.6)):
        records[f"mass_{when}"], records[f"share_{when}"] = masses, np.multiply(masses, share)
        records[f"text_{when}"], records[f"target_{when}"] = 0.1, 0.9 - share
    scores = [np.full((4, 4), mass / 16, "f") for mass in masses]
    maps = [ReferenceMap(0, image, score, np.full((4, 4), weight, "f"), score) for image, score in enumerate(scores)]
    Trace(lambda: Contents(records, maps, [])).save(picture.with_suffix(TRACE_SUFFIX))


def details(page):
    texts = re.findall(r'<script type="application/json">(.*?)</script>', page.read_text("utf-8"))
    return list(map(json.loads, texts))


def decoded(address):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2]))).convert("RGB"), float)
