"""Text to token ids and back."""

import re
from collections.abc import Sequence

import tokenizers
from msgspec.structs import asdict

from .added_tokens import AddedToken

_HIGH_BYTE_TOKEN = re.compile(r"<0x([89A-Fa-f][0-9A-Fa-f])>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level vocabularies spell a visible Latin-1 byte as itself, and the others from U+0100 upwards."""
    visible = {byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")}
    others = sorted(set(range(256)) - visible)
    return {chr(byte): byte for byte in visible} | {chr(256 + rank): byte for rank, byte in enumerate(others)}


_BYTE_OF_LETTER = _byte_level_alphabet()


class Tokenizer:
    """A compiled Hugging Face tokenizer. Thread-safe, and it never pads or truncates, whatever the file asks for."""

    def __init__(self, definition: str, added: Sequence[AddedToken] = (), bos: str | None = None) -> None:
        """`definition` is the text of a tokenizer.json. A `bos` is added before what its post-processor adds."""
        editable = tokenizers.Tokenizer.from_str(definition)
        editable.add_tokens([tokenizers.AddedToken(**asdict(token)) for token in added])
        editable.padding = None
        editable.truncation = None
        self._compiled = editable.compile()
        self._bos_id = self.token_id(bos) if bos else None
        self._byte_level = _has_step(editable.decoder, tokenizers.decoders.ByteLevel)
        self._byte_fallback = _has_step(editable.decoder, tokenizers.decoders.ByteFallback)
        self._model_vocab_size = self._compiled.get_vocab_size(with_added_tokens=False)
        self._anchor = self.encode("a", add_special_tokens=False)
        self._anchor_chars = len(self.decode(self._anchor, skip_special_tokens=False))
        self._bytes_by_token: dict[int, bytes] = {}
        self.adds_tokens = bool(self.encode("", add_special_tokens=True))
        self.vocab_size = self._compiled.get_vocab_size()
        self.added_tokens = list(self._compiled.added_tokens.values())
        self.special_ids = frozenset(token for token, added in self._compiled.added_tokens.items() if added.special)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        ids = self._compiled.encode(text, add_special_tokens=add_special_tokens).ids
        return [self._bos_id, *ids] if add_special_tokens and self._bos_id is not None else ids

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        """Ids outside the vocabulary decode to nothing."""
        return self._compiled.decode(ids, skip_special_tokens)

    def token_id(self, spelling: str) -> int | None:
        return self._compiled.token_to_id(spelling)

    def has_token(self, token: int) -> bool:
        return self._compiled.id_to_token(token) is not None

    def token_bytes(self, token: int, *, first: bool = False) -> bytes:
        """The UTF-8 that `token` adds to a text, which may be part of a character.

        Some decoders drop the leading space of a text's `first` token.
        """
        if first:
            return self._spelled_bytes(token) or self.decode([token], skip_special_tokens=False).encode()
        piece = self._bytes_by_token.get(token)
        if piece is None:
            piece = self._spelled_bytes(token) or self._text_after_anchor(token).encode()
            self._bytes_by_token[token] = piece
        return piece

    def _text_after_anchor(self, token: int) -> str:
        return self.decode([*self._anchor, token], skip_special_tokens=False)[self._anchor_chars :]

    def _spelled_bytes(self, token: int) -> bytes | None:
        """For a token that stands for bytes beyond ASCII. The library decodes only to text, which cannot hold them."""
        spelling = self._compiled.id_to_token(token) or ""
        high_byte = _HIGH_BYTE_TOKEN.fullmatch(spelling)
        if self._byte_fallback and high_byte:
            return bytes.fromhex(high_byte[1])
        is_added = token >= self._model_vocab_size  # and so spelled as its own text
        if self._byte_level and not is_added and all(letter in _BYTE_OF_LETTER for letter in spelling):
            spelled = bytes(_BYTE_OF_LETTER[letter] for letter in spelling)
            return None if spelled.isascii() else spelled
        return None


def _has_step(decoder: tokenizers.decoders.Decoder | None, kind: type) -> bool:
    if isinstance(decoder, tokenizers.decoders.Sequence):
        return any(_has_step(decoder[index], kind) for index in range(len(decoder)))
    return isinstance(decoder, kind)
