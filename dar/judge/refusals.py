"""What a server's error means: whether to try again, whether other requests would fare alike, and what to advise.

Servers agree on little but the words of their messages, so those count for more than the HTTP status.
"""

import json
import re
import time
from email.utils import parsedate_to_datetime
from typing import Any, Literal

from dar.errors import DARError

# Who else would meet the same error: no other case, perhaps others, or all.
Reach = Literal["case", "unknown", "all"]

_CONTEXT = (
    r"context.(length|size|window)|max.model.len|maximum model length|(prompt|input) is too long"
    r"|maximum (allowed (input )?length|number of tokens)"
)
_IMAGE_COUNT = (
    r"(at most|more than|only|only supports|up to|maximum of|limit of) (\d+|one|a single) image"
    r"|too many images|number of images|image count|multiple images|images? per (request|prompt)"
)
_NO_VISION = (
    r"image(_url| input)s? (is |are )?(not|only) supported|(not|n.t|that) support (image|vision)|not a multimodal"
)
_TOO_LARGE = r"image.{0,40}(exceeds?|too large)|(entity|payload|request).too.large"
_FILTERED = r"content.(filter|management|policy)|moderation|flagged"
_NO_CREDIT = r"insufficient.(quota|credits)|credit balance"
_BAD_KEY = r"api.key.(not valid|invalid|expired)|valid api key"
_UNSUPPORTED = r"unsupported|not support|deprecated|not (allowed|permitted)|only|unrecognized|unknown"


class RequestError(DARError):
    """A try that brought no reply."""

    def __init__(self, message: str, *, retry: bool = True, wait: float = 0, reach: Reach = "unknown") -> None:
        super().__init__(message)
        self.retry = retry
        self.wait = wait  # Seconds that the server asked for.
        self.reach = reach


def error_message(body: Any) -> str:
    """The words in an error's body, however deep the server wrapped them."""
    if isinstance(body, list) and body:  # Gemini
        return error_message(body[0])
    if not isinstance(body, dict):
        return str(body or "no message")
    inner = body.get("error") if isinstance(body.get("error"), dict) else None
    said = inner or body.get("message") or body.get("error") or body.get("detail")
    message = said if isinstance(said, str) else error_message(said) if isinstance(said, dict) else json.dumps(body)
    metadata = body.get("metadata")  # OpenRouter passes on its provider's error here.
    return f"{message}: {metadata['raw']}" if isinstance(metadata, dict) and "raw" in metadata else message


def field_changes(status: int, said: str, fields: dict[str, Any]) -> dict[str, Any]:
    """What to change in a request whose sampling `fields` were refused, as reasoning models do. None drops a field."""
    if status not in (400, 422) or _says(said, _CONTEXT) or not _says(said, _UNSUPPORTED):
        return {}
    if "max_tokens" in fields and "max_tokens" in said:
        return {"max_tokens": None, "max_completion_tokens": fields.get("max_completion_tokens", fields["max_tokens"])}
    return {"temperature": None} if "temperature" in fields and _says(said, "temperature") else {}


def diagnose(message: str, status: int, body: str, wait: float, *, images: int, key_advice: str) -> RequestError:
    """`message` with advice that fits the error's `body`. `images` is the most that a request of this run has."""

    def final(reach: Reach, advice: str) -> RequestError:
        return RequestError(f"{message} {advice}".strip(), retry=False, reach=reach)

    if (status == 402 and not wait) or _says(body, _NO_CREDIT):
        return final("all", "The account has no credit left.")
    if status == 429:
        return RequestError(f"{message} Lower --concurrency, or raise `retries`.", wait=wait)
    if status == 401 or _says(body, _BAD_KEY):
        return final("all", key_advice)
    if _says(body, _CONTEXT):
        return final("case", "Give the judge a longer context (in vLLM: --max-model-len), or scale the pictures down.")
    if _says(body, _IMAGE_COUNT):
        return final(
            "all",
            f"A request needs up to {images} images (the references plus one), so the server must allow "
            f"that many; in vLLM: --limit-mm-per-prompt '{{\"image\": {images}}}'.",
        )
    if _says(body, _NO_VISION):
        return final("all", "The judge must be a model that takes images (in llama.cpp, with its --mmproj).")
    if status == 413 or _says(body, _TOO_LARGE):
        return final("case", "Scale this case's pictures down.")
    if status in (404, 405) or _says(body, "unexpected endpoint"):  # LM Studio says that with status 200.
        return final("all", "Check the judge's `model`, and that its `endpoint` ends in /v1.")
    if status in (200, 402, 408, 409) or status >= 500:
        return RequestError(message, wait=wait)
    if _says(body, _FILTERED):
        return final("case", "The server's content filter refused this case.")
    return final("unknown", key_advice if status == 403 else "")


def retry_after(header: str) -> float:
    """Seconds to wait, from a number or a date."""
    try:
        return max(0.0, float(header))
    except ValueError:
        try:
            return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
        except ValueError:
            return 0.0


def _says(text: str, pattern: str) -> bool:
    return re.search(pattern, text, re.IGNORECASE) is not None
