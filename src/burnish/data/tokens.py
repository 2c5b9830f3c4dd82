"""Tokenise passages so that each piece follows exactly the tokens that inference would put before it."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from transformers import PreTrainedTokenizerFast

from burnish.data.chat import Passage, Piece, tokenizer_of
from burnish.data.control_tokens import TOKEN_BREAK
from burnish.data.formats import common_prefix_length

Ids = list[int]

# In characters. Tokenizing takes some 300 bytes for each, so longer text is first measured in chunks of this size.
_CHUNK_LENGTH = 2**15
_MAX_TOKENS_ADDED_BY_CUT = 64


class PassageTokenizer:
    def __init__(self, processing_class: Any) -> None:
        self._tokenizer = tokenizer = tokenizer_of(processing_class)
        self._is_only_backend = all(
            getattr(type(tokenizer), name, None) is getattr(PreTrainedTokenizerFast, name)
            for name in ("__call__", "_encode_plus")
        )
        # Text before one of these tokens cannot affect how the text after it is tokenised.
        template = f"{processing_class.chat_template} {tokenizer.eos_token}"
        self._anchors = sorted(token for token in tokenizer.get_added_vocab() if token in template and token.strip())
        bare, framed = self._encode(["a"])["a"], tokenizer("a")["input_ids"]
        opening = next((at for at in range(len(framed)) if framed[at : at + len(bare)] == bare), 0)
        self._opening: Ids = framed[:opening]
        self._closing: Ids = framed[opening + len(bare) :]

    def __call__(self, passages: Sequence[Passage]) -> list[list[Ids]]:
        """The ids of each piece. Together they equal the whole text's, unless a token would span two pieces."""
        in_context = [self._with_contexts(passage) for passage in passages]
        self._split_common_prefix(in_context)
        pairs = [pair for passage in in_context for piece in passage for pair in piece if pair[1]]
        known = self._encode(text for context, segment in pairs for text in (context, context + segment))
        return [[self._join_continuations(piece, known) for piece in passage] for passage in in_context]

    def shorten(self, text: str, max_token_count: float, keeps_end: bool = False) -> str:
        """`text`, or a part of it that already has more than `max_token_count` tokens. Memory use is bounded."""
        if len(text) <= max(_CHUNK_LENGTH, max_token_count):
            return text
        token_count = 0
        for length in range(_CHUNK_LENGTH, len(text), _CHUNK_LENGTH):
            start = len(text) - length if keeps_end else length - _CHUNK_LENGTH
            ((ids,),) = self([[Piece(text[start : start + _CHUNK_LENGTH], False)]])
            token_count += len(ids) - _MAX_TOKENS_ADDED_BY_CUT
            if token_count > max_token_count:
                return text[-length:] if keeps_end else text[:length]
        return text

    def plain(self, prompt: str, answer: str) -> Passage:
        """Plain text ends with EOS, once."""
        eos = self._tokenizer.eos_token or ""
        return [Piece(prompt, False), Piece(answer if answer.endswith(eos) else answer + eos, True)]

    def opened(self, ids: Ids) -> Ids:
        """Plain text begins with what the tokenizer puts first, such as BOS, once."""
        return ids if ids[: len(self._opening)] == self._opening else self._opening + ids

    def framed(self, ids: Ids) -> Ids:
        """A classifier's text also ends with what the tokenizer puts last, such as SEP, once."""
        return self.opened(ids if ids[len(ids) - len(self._closing) :] == self._closing else ids + self._closing)

    def _encode(self, texts: Iterable[str]) -> dict[str, Ids]:
        distinct = list(dict.fromkeys(texts))
        if not distinct:
            return {}
        # Where the backend can do the rest without offsets, the first text still clears its padding and truncation.
        usual = distinct[:1] if self._is_only_backend else distinct
        ids = self._tokenizer(usual, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]
        if rest := distinct[len(usual) :]:
            encodings = self._tokenizer.backend_tokenizer.encode_batch_fast(rest, add_special_tokens=False)
            ids += [encoding.ids for encoding in encodings]
        return dict(zip(distinct, ids, strict=True))

    def _with_contexts(self, passage: Passage) -> list[list[tuple[str, str]]]:
        """For each piece, its segments between breaks, each with the text before it that can affect its tokens."""
        pieces, before = [], ""
        for piece in passage:
            before = before and before[max([0, *map(before.rfind, self._anchors)]) :]
            first, *others = piece.text.split(TOKEN_BREAK)
            # A newline is the context after a break, as a tokenizer may add a space at the start of a text.
            pieces.append([(before, first), *[("\n", segment) for segment in others]])
            before = "".join(pieces[-1][-1])
        return pieces

    def _split_common_prefix(self, passages: list[list[list[tuple[str, str]]]]) -> None:
        """Make a system message or a list of tools that all passages begin with a segment, which is tokenized once."""
        first_pieces = [next((piece for piece in passage if piece[0][1]), [("", "")]) for passage in passages]
        texts = [piece[0][1] for piece in first_pieces]
        prefix = texts[0][: common_prefix_length(min(texts), max(texts))] if len(texts) > 1 else ""
        start, anchor = max(((prefix.rfind(anchor), anchor) for anchor in self._anchors), default=(0, ""))
        if start > 0:
            prefix = prefix[: start + len(anchor)]
            for piece in first_pieces:
                piece[:1] = [("", prefix), (anchor, piece[0][1][len(prefix) :])]

    def _join_continuations(self, pairs: list[tuple[str, str]], known: dict[str, Ids]) -> Ids:
        return list(chain.from_iterable(self._continuation(*pair, known) for pair in pairs))

    def _continuation(self, context: str, piece: str, known: dict[str, Ids]) -> Ids:
        if not piece:
            return []
        before, joint = known[context], known[context + piece]
        if joint[: len(before)] == before:
            return joint[len(before) :]
        # A token spans the boundary. Tokenising the piece alone can add a leading space, which a lead-in avoids.
        leads = ["", "\n", "0", self._tokenizer.eos_token or ""]
        tried = self._encode(text for lead in leads for text in (lead, lead + piece))
        candidates = [
            tried[lead + piece][len(tried[lead]) :]
            for lead in leads
            if common_prefix_length(tried[lead], tried[lead + piece]) == len(tried[lead])
        ]
        text = self._tokenizer.decode(joint)
        return next((ids for ids in candidates if self._tokenizer.decode(before + ids) == text), candidates[0])
