"""Escape the spelling of control tokens in text, so that it is tokenized as ordinary text."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

# Noncharacters, which Unicode reserves for internal use. The text on its two sides is tokenized separately.
TOKEN_BREAK = "\ufdd1\ufdd0"
# As `repr` and `json.dumps` write it.
ASCII_TOKEN_BREAK = ascii(TOKEN_BREAK).strip("'")
# These stand in rendered text only to be found again. Data that spells one is escaped like a control token.
PLACEHOLDER, ANSWER_PLACEHOLDER, SPAN_DELIMITER = "zq7message", "zq7reply", "zq7span"
_RESERVED = (TOKEN_BREAK, ASCII_TOKEN_BREAK, PLACEHOLDER, ANSWER_PLACEHOLDER, SPAN_DELIMITER)


def compile_alternatives(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern that matches the longest of `texts`, or nothing if there are none."""
    ordered = sorted(set(texts), key=lambda text: (-len(text), text))
    return re.compile("|".join(map(re.escape, ordered)) or "(?!)")


def get_marker_tokens(tokenizer: Any) -> dict[str, bool]:
    """The added tokens that are not words or whitespace, each with whether it is special."""
    tokens = tokenizer.added_tokens_decoder.values()
    return {
        token.content: token.special
        for token in tokens
        if len(token.content.strip()) > 1 and (token.special or not token.content.strip().isalnum())
    }


class TokenEscaper:
    """Inserts `TOKEN_BREAK` after the first character of each of `tokens`."""

    def __init__(self, tokens: Iterable[str]) -> None:
        self._token = compile_alternatives([*tokens, *_RESERVED])

    def is_needed(self, text: str) -> bool:
        return self._token.search(text) is not None

    def escape(self, value: Any) -> Any:
        """Escape every str in a JSON value, keys included."""
        if isinstance(value, str):
            return self._escape_text(value) if self.is_needed(value) else value
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list | tuple) else value

    def _escape_text(self, text: str) -> str:
        segments, start = [], 0
        # Each search resumes inside the previous match, as tokens may overlap.
        while match := self._token.search(text, start):
            segments.append(text[start : (start := match.start() + 1)])
        return TOKEN_BREAK.join([*segments, text[start:]])
