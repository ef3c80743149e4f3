"""One try at an OpenAI-compatible server, bounded in time and in size."""

import asyncio
import json
import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit

import openai

from dar.errors import DARError
from dar.files import MEGABYTE
from dar.micon.judges import Judge
from dar.micon.replies import Attempt
from dar.micon.text import excerpt

_MAX_REPLY_BYTES = MEGABYTE
_SHORTEST_SECRET = 8  # Blanking a key such as "1" out of a reply would change its verdict.
_IMAGE_LIMIT = re.compile(
    r"(at most|more than|only|up to|maximum of|limit of) (\d+|one|a single) image"
    r"|too many images|number of images|image count|multiple images|images? per (request|prompt)",
    re.IGNORECASE,
)


class RequestError(DARError):
    """A try that brought no reply."""

    def __init__(self, message: str, *, retry: bool = True, wait: float = 0, hopeless: bool = False) -> None:
        super().__init__(message)
        self.retry = retry
        self.wait = wait  # Seconds that the server asked for.
        self.hopeless = hopeless  # Other requests would meet the same.


class Client:
    def __init__(self, judge: Judge, most_images: int) -> None:
        self._judge = judge
        self._most_images = most_images
        # An explicit key keeps OPENAI_API_KEY from being sent to a server it was not meant for.
        self._openai = openai.AsyncOpenAI(
            base_url=judge.endpoint, api_key=judge.key or "dummy", timeout=None, max_retries=0
        )

    async def close(self) -> None:
        await self._openai.close()

    async def send(self, messages: list[Any]) -> Attempt:
        try:
            # The client's own timeout counts from the last byte, so a trickle would never trip it.
            body = await asyncio.wait_for(self._post(messages), self._judge.timeout)
        except asyncio.TimeoutError:
            raise RequestError(
                f"No reply within {self._judge.timeout:g} s. Raise --timeout, or lower --concurrency."
            ) from None
        except openai.APIStatusError as error:
            raise self._refusal(error) from None
        except RequestError:
            raise
        except Exception as error:  # A body that breaks off raises the errors of whichever HTTP library openai uses.
            cause = error.__cause__ or error
            raise RequestError(
                f"The connection to {self._judge.address} failed ({self._quote(str(cause) or type(cause).__name__)}). "
                "Check that the judge is running there."
            ) from None
        return self._attempt(body)

    async def _post(self, messages: list[Any]) -> bytes:
        identity = self._judge.identity
        body = bytearray()
        async with self._openai.chat.completions.with_streaming_response.create(
            model=identity.model, messages=messages, temperature=identity.temperature, max_tokens=identity.max_tokens
        ) as response:
            async for block in response.iter_bytes():
                body += block
                if len(body) > _MAX_REPLY_BYTES:
                    raise RequestError("The reply is larger than the limit of 1 MB.", retry=False)
        return bytes(body)

    def _attempt(self, body: bytes) -> Attempt:
        try:
            choice = json.loads(body)["choices"][0]
            content = choice["message"].get("content") or choice["message"].get("refusal") or ""
            if isinstance(content, list):
                content = "".join(part["text"] for part in content if part.get("type") == "text")
            return Attempt(reply=self._redact(content), cut_off=choice.get("finish_reason") == "length")
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise RequestError(
                f"{self._judge.address} did not answer with a chat completion: "
                f"{self._quote(body.decode(errors='replace'))}"
            ) from None

    def _refusal(self, error: openai.APIStatusError) -> RequestError:
        status = error.status_code
        said = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
        message = f"HTTP {status} from {self._judge.address}: {self._quote(str(said or 'no message')).rstrip('.')}."
        if status in (408, 409, 429) or status >= 500:
            advice = " Lower --concurrency, or raise `retries`." if status == 429 else ""
            return RequestError(message + advice, wait=_retry_after(error.response.headers))
        if status in (401, 403):
            return RequestError(f"{message} {self._judge.key_advice}", retry=False, hopeless=status == 401)
        if status in (404, 405):
            advice = "Check the judge's `model`, and that its `endpoint` ends in /v1."
            return RequestError(f"{message} {advice}", retry=False, hopeless=True)
        advice = (
            f"A request needs up to {self._most_images} images (the references plus one), so the server must allow "
            f"that many; in vLLM: --limit-mm-per-prompt '{{\"image\": {self._most_images}}}'."
        )
        return RequestError(f"{message} {advice}", retry=False, hopeless=bool(_IMAGE_LIMIT.search(str(said))))

    def _quote(self, text: str) -> str:
        return excerpt(self._redact(text, shortest=1))

    def _redact(self, text: str, shortest: int = _SHORTEST_SECRET) -> str:
        """Servers echo keys, above all when they refuse one."""
        for secret in (self._judge.key, urlsplit(self._judge.endpoint).password or ""):
            if len(secret) >= shortest:
                text = text.replace(secret, "[key]")
        return text


def _retry_after(headers: Mapping[str, str]) -> float:
    """Seconds to wait, from a number or a date."""
    value = headers.get("retry-after", "")
    try:
        return max(0.0, float(value))
    except ValueError:
        try:
            return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
        except ValueError:
            return 0.0
