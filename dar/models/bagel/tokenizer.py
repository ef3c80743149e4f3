"""BAGEL's tokenizer and its four marker tokens."""

from pathlib import Path

from tokenizers import Tokenizer

from dar.errors import InputError
from dar.files import MEGABYTE, read_text

TEXT_START, TEXT_END = "<|im_start|>", "<|im_end|>"
_MARKERS = (TEXT_START, TEXT_END, "<|vision_start|>", "<|vision_end|>")


class BagelTokenizer:
    def __init__(self, path: Path) -> None:
        text = read_text(path, limit=50 * MEGABYTE)
        try:
            self._tokenizer = Tokenizer.from_str(text)
        except Exception as error:  # The library raises nothing narrower.
            raise InputError(f"{path}: not a tokenizer ({error}). Download it again.") from error
        # A file saved after training can carry these, and would then cut or pad prompts.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        ids = [found for marker in _MARKERS if (found := self._tokenizer.token_to_id(marker)) is not None]
        if len(ids) < len(_MARKERS):
            raise InputError(f"{path}: not BAGEL's tokenizer, which has the tokens {', '.join(_MARKERS)}.")
        self.text_start, self.text_end = ids[:2]
        self.picture_markers = (ids[2], ids[3])

    def encode(self, text: str) -> list[int]:
        """The ids of a text between its two markers."""
        return [self.text_start, *self._tokenizer.encode(text, add_special_tokens=False).ids, self.text_end]

    def decode(self, ids: list[int]) -> str:
        """The embedding has more rows than the tokenizer has ids. Those rows stand for no text."""
        return self._tokenizer.decode(ids, skip_special_tokens=False)
