"""A tokenizer that knows the scenes' words, and a one-layer Qwen2 decoder to read them."""

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen2Config, Qwen2Model

from dar.demo.scenes import INSTRUCTIONS
from dar.models.omnigen2.conditioning import CHAT_TEMPLATE

_UNKNOWN = "<|unknown|>"


def build_tokenizer() -> PreTrainedTokenizerFast:
    words = [_UNKNOWN, *sorted({word for instruction in INSTRUCTIONS for word in str(instruction).split()})]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, _UNKNOWN))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    # The template never changes, so each of its two halves is one token.
    tokenizer.add_special_tokens(CHAT_TEMPLATE.split("{prompt}"))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token=_UNKNOWN)


def build_text_encoder(vocabulary: int) -> Qwen2Model:
    config = Qwen2Config(
        vocab_size=vocabulary,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        initializer_range=0.2,
    )
    return Qwen2Model(config)
