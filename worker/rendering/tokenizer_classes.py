"""The tokenizer classes of transformers 5 that language models use.

Each keeps the vocabulary, the merges and the post-processor of tokenizer.json, and has its own parts in place of the
rest. The parts are written here as tokenizer.json would spell them.
"""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct

Part = dict[str, Any]

_END_OF_TEXT = "<|endoftext|>"
_NFC = {"type": "NFC"}
_SPACE_MARK = "▁"
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN3_5_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_QWEN_TOKENS = dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END_OF_TEXT)
_GPT2_TOKENS = dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END_OF_TEXT)


class TokenizerClass(Struct, frozen=True, kw_only=True):
    """What a class puts around a vocabulary, given the settings in tokenizer_config.json."""

    normalizer: Part | None = None
    pre_tokenizer: Part
    decoder: Part
    default_tokens: Mapping[str, str]  # for the special tokens that the files do not name
    byte_fallback: bool = False
    uses_unk: bool = False  # otherwise a character outside the vocabulary is dropped
    adds_bos: bool | None = None  # None leaves that to the file's post-processor
    resets_special_tokens: bool = False  # so that they strip no whitespace, whatever the files say


def tokenizer_class(name: str, settings: Mapping[str, Any]) -> TokenizerClass | None:
    """None for a class that takes tokenizer.json as it is, and for one that is not known here."""
    return _CLASSES[name](settings) if name in _CLASSES else None


def _gpt2(settings: Mapping[str, Any]) -> TokenizerClass:
    return TokenizerClass(pre_tokenizer=_byte_level(settings), decoder=_byte_level({}), default_tokens=_GPT2_TOKENS)


def _gpt_neox(settings: Mapping[str, Any]) -> TokenizerClass:
    return TokenizerClass(
        normalizer=_NFC,
        pre_tokenizer=_byte_level(settings),
        decoder=_byte_level({}),
        default_tokens=_GPT2_TOKENS | {"pad_token": "<|padding|>"},
        adds_bos=False,
    )


def _cohere(settings: Mapping[str, Any]) -> TokenizerClass:
    digits = {"type": "Digits", "individual_digits": True}
    return TokenizerClass(
        normalizer=_NFC,
        pre_tokenizer={"type": "Sequence", "pretokenizers": [digits, _byte_level(settings)]},
        decoder=_byte_level({}),
        default_tokens={
            "bos_token": "<BOS_TOKEN>",
            "eos_token": "<|END_OF_TURN_TOKEN|>",
            "unk_token": "<UNK>",
            "sep_token": "<SEP>",
            "pad_token": "<PAD>",
            "cls_token": "<CLS>",
            "mask_token": "<MASK_TOKEN>",
        },
    )


def _qwen(settings: Mapping[str, Any], words: str, *, resets_special_tokens: bool) -> TokenizerClass:
    split = {"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": False}
    return TokenizerClass(
        normalizer=_NFC,
        pre_tokenizer={"type": "Sequence", "pretokenizers": [split, _byte_level(settings) | {"use_regex": False}]},
        decoder=_byte_level({}),
        default_tokens=_QWEN_TOKENS,
        resets_special_tokens=resets_special_tokens,
    )


def _llama(settings: Mapping[str, Any]) -> TokenizerClass:
    adds_space = settings.get("add_prefix_space") is not False
    scheme = "always" if settings.get("legacy") else "first"
    return TokenizerClass(
        pre_tokenizer=_metaspace(scheme if adds_space else "never"),
        decoder=_pieces_decoder(strips_space=adds_space),
        default_tokens=_LLAMA_TOKENS,
        byte_fallback=True,
    )


def _code_llama(settings: Mapping[str, Any]) -> TokenizerClass:
    infilling = {"prefix_token": "▁<PRE>", "middle_token": "▁<MID>", "suffix_token": "▁<SUF>", "eot_token": "▁<EOT>"}
    return TokenizerClass(
        pre_tokenizer=_metaspace("never" if settings.get("add_prefix_space") is False else "first"),
        decoder=_pieces_decoder(strips_space=True),
        default_tokens=_LLAMA_TOKENS | infilling | {"fill_token": "<FILL_ME>"},
        byte_fallback=True,
        uses_unk=True,
        adds_bos=True,
    )


def _gemma(settings: Mapping[str, Any]) -> TokenizerClass:
    return TokenizerClass(
        normalizer={"type": "Replace", "pattern": {"String": " "}, "content": _SPACE_MARK},
        pre_tokenizer={"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False},
        decoder=_pieces_decoder(strips_space=False),
        default_tokens={f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")},
        byte_fallback=True,
        uses_unk=True,
    )


def _byte_level(settings: Mapping[str, Any]) -> Part:
    adds_space = bool(settings.get("add_prefix_space"))
    return {"type": "ByteLevel", "add_prefix_space": adds_space, "trim_offsets": True, "use_regex": True}


def _metaspace(prepend_scheme: str) -> Part:
    return {"type": "Metaspace", "replacement": _SPACE_MARK, "prepend_scheme": prepend_scheme, "split": False}


def _pieces_decoder(*, strips_space: bool) -> Part:
    steps: list[Part] = [
        {"type": "Replace", "pattern": {"String": _SPACE_MARK}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if strips_space:
        steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {"type": "Sequence", "decoders": steps}


_CLASSES: dict[str, Callable[[Mapping[str, Any]], TokenizerClass]] = {
    "CodeLlamaTokenizer": _code_llama,
    "CohereTokenizer": _cohere,
    "GemmaTokenizer": _gemma,
    "GPT2Tokenizer": _gpt2,
    "GPTNeoXTokenizer": _gpt_neox,
    "LlamaTokenizer": _llama,
    "Qwen2Tokenizer": lambda settings: _qwen(settings, _QWEN2_WORDS, resets_special_tokens=True),
    "Qwen3_5Tokenizer": lambda settings: _qwen(settings, _QWEN3_5_WORDS, resets_special_tokens=False),
}
