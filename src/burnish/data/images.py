"""The images of a row: reading them, and the tokens and pixels that a processor makes of them."""

import base64
import binascii
import copy
import hashlib
import io
import os
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from burnish.data.chat import Passage, Piece
from burnish.data.formats import Message, Row
from burnish.data.messages import IMAGE_PART_TYPES
from burnish.data.rows import IMAGE_COLUMNS, MESSAGE_COLUMNS, DataError, decoded_row
from burnish.data.sample import Images, Ints
from burnish.extras import require

_SOURCES = ("image", "path", "url")  # where a message's part may hold its image


def is_image_processor(processing_class: Any) -> bool:
    return hasattr(processing_class, "image_processor") and hasattr(processing_class, "image_token")


def has_images(dataset: Any) -> bool:
    """Going by the first row of it, or of each in a dictionary of datasets."""
    if isinstance(dataset, dict):
        return any(map(has_images, dataset.values()))
    row = next(iter(dataset or ()), None)
    if not isinstance(row, dict):
        return False
    row = decoded_row(row, getattr(dataset, "features", None))
    if isinstance(row.get("input"), dict):  # OpenAI's preference format
        row = row | row["input"]
    parts = (part for column in MESSAGE_COLUMNS for part in _parts(row.get(column)))
    return any(column in row for column in IMAGE_COLUMNS) or any(part.get("type") in IMAGE_PART_TYPES for part in parts)


def _parts(messages: Any) -> list[dict[str, Any]]:
    contents = (each.get("content") for each in messages if isinstance(each, dict)) if type(messages) is list else ()
    return [part for content in contents if isinstance(content, list) for part in content if isinstance(part, dict)]


def _image_sources(messages: list[Message]) -> list[Any]:
    """What each image part holds, or None."""
    parts = (part for part in _parts(messages) if part["type"] == "image")
    return [next((part[name] for name in _SOURCES if part.get(name) is not None), None) for part in parts]


class Processed(NamedTuple):
    """What the processor made of a passage's images."""

    passage: Passage  # with all of their tokens in place of each image's one marker
    ids: Ints  # as far as the last piece that has an image
    inputs: dict[str, np.ndarray]
    digest: bytes


class ImageReader:
    """`token_id` stands in the model's input wherever it puts a part of an image."""

    def __init__(self, processor: Any, token_id: int) -> None:
        self._pillow = require("PIL.Image", extra="vision", feature="Training on images", package="pillow")
        self._processor, self._token_id = processor, token_id
        # What the chat template writes for an image.
        markers = [str(getattr(processor, name)) for name in ("image_token", "boi_token") if hasattr(processor, name)]
        self._marker = next((each for each in markers if each in str(processor.chat_template)), markers[0])

    def placed(self, row: Row) -> Row:
        """The standardised row with an empty image part for each image, and the images in order as `images`."""
        given: Any = next((row[column] for column in IMAGE_COLUMNS if row.get(column) is not None), [])
        waiting = list(given) if isinstance(given, list) else [given]
        row = {name: value for name, value in row.items() if name not in IMAGE_COLUMNS}
        columns = [column for column in MESSAGE_COLUMNS if isinstance(row.get(column), list)]
        sources = {column: _image_sources(row[column]) for column in columns}
        if not any(sources.values()):
            # Some datasets write the marker into their text. Otherwise the images open the first user message.
            if waiting and self._marker not in str([row[column] for column in columns]):
                row |= {
                    each: _opened(row[each], len(waiting)) for each in (["prompt"] if "prompt" in columns else columns)
                }
            return row | {"images": [self._read(each) for each in waiting]}

        if sources.pop("rejected", []) != sources.get("chosen", []):  # both may hold the prompt
            raise DataError("`chosen` and `rejected` must have the same images")
        own = [source for listed in sources.values() for source in listed]
        if (empty := sum(each is None for each in own)) != len(waiting) and (empty or len(waiting) != len(own)):
            raise DataError(f"it has {len(waiting)} images, but its messages have places for {empty}")
        row |= {column: [_emptied(message) for message in row[column]] for column in columns}
        return row | {"images": [self._read(waiting.pop(0) if each is None else each) for each in own]}

    def _read(self, image: Any) -> Any:
        if isinstance(image, dict):  # as `datasets` stores one
            image = io.BytesIO(image["bytes"]) if image.get("bytes") else image.get("path")
        if isinstance(image, str) and image.startswith("data:"):
            try:
                image = io.BytesIO(base64.b64decode(image.partition(",")[2]))
            except binascii.Error as error:
                raise DataError(f"its image is a data URL that is not valid base64: {error}") from error
        if isinstance(image, str) and "://" in image:
            raise DataError(f"its image is the address {image:.100}. Download it, and give its path")
        try:
            if isinstance(image, str | os.PathLike | io.BytesIO):
                from PIL.ImageOps import exif_transpose

                with self._pillow.open(image) as opened:
                    image = exif_transpose(opened)
        except (OSError, self._pillow.DecompressionBombError) as error:
            raise DataError(f"its image cannot be read: {error}") from error
        if not isinstance(image, self._pillow.Image):
            raise DataError(f"an image must be a PIL image or a file's path, but is {image!r:.80}")
        return image

    def check(self, passages: Sequence[Passage], images: Sequence[Any]) -> None:
        markers = max((sum(piece.text.count(self._marker) for piece in each) for each in passages), default=0)
        if markers != len(images):
            raise DataError(f"it has {len(images)} images, but its text has {markers} of the marker {self._marker}")

    def process(self, passages: Sequence[Passage], images: Sequence[Any]) -> list[Processed | None]:
        """A passage may have only the first few of the images."""
        known: dict[tuple[str, ...], Processed] = {}
        results: list[Processed | None] = []
        for passage in passages:
            reach = max((at + 1 for at, piece in enumerate(passage) if self._marker in piece.text), default=0)
            texts = tuple(piece.text for piece in passage[:reach])
            if texts and texts not in known:
                known[texts] = self._process(passage[:reach], images[: "".join(texts).count(self._marker)])
            head = known.get(texts)
            results.append(head and head._replace(passage=head.passage + passage[reach:]))
        return results

    def _process(self, passage: Passage, images: Sequence[Any]) -> Processed:
        processor, text = copy.copy(self._processor), "".join(piece.text for piece in passage)
        processor.tokenizer = listener = _Listener(processor.tokenizer)
        inputs = processor(text=[text], images=[list(images)], add_special_tokens=False, return_tensors="pt")
        inputs = {name: value.contiguous().numpy() for name, value in inputs.items() if name != "attention_mask"}
        digest = hashlib.sha256()
        for image in images:
            digest.update(repr((image.mode, image.size, image.getpalette())).encode() + image.tobytes())
        return Processed(self._cut_like(passage, listener.text), inputs.pop("input_ids")[0], inputs, digest.digest())

    def _cut_like(self, passage: Passage, expanded: str) -> Passage:
        """The text between markers is unchanged, so each piece ends as far after a marker as it did."""
        between = "".join(piece.text for piece in passage).split(self._marker)
        starts = [expanded.find(between[0])]
        for before, text in pairwise(between[:-1]):
            starts.append(expanded.find(text, starts[-1] + len(before)))
        starts.append(len(expanded) - len(between[-1]))
        if min(starts) < 0 or not expanded.endswith(between[-1]):
            raise DataError("the processor rewrites its text, so the tokens to train on cannot be told from the rest")
        pieces, written, start = [], "", 0
        for piece in passage:
            written += piece.text
            end = starts[written.count(self._marker)] + len(written.rpartition(self._marker)[2])
            pieces.append(Piece(expanded[start:end], piece.trained))
            start = end
        return pieces

    def located(self, processed: Processed | None, whole: Ints, kept: slice = slice(None)) -> Images | None:
        """The images of the sequence `whole[kept]`."""
        if processed is None:
            return None
        places, own_places = (np.flatnonzero(ids == self._token_id) for ids in (whole, processed.ids))
        first, last, _ = kept.indices(len(whole))
        if not len(places) or len(places) != len(own_places):
            raise DataError("the processor did not give the tokens that the model takes for its images")
        if places[0] < first or places[-1] >= last:
            raise DataError(f"`max_length` would cut into its images, which end at token {places[-1] + 1:,}")
        start, end = int(places[0]) - first, int(places[-1]) + 1 - first
        key = hashlib.sha256(processed.digest + whole[kept][:end].astype(np.int64).tobytes()).digest()
        of_tokens = {name for name, value in processed.inputs.items() if value.shape[:2] == (1, len(processed.ids))}
        # Escaped text has other tokens in the processor's ids, so positions count from the previous image token.
        positions = np.arange(first, first + max(len(processed.ids), end + 1))
        previous = np.maximum(np.searchsorted(places, positions, side="right") - 1, 0)
        last_before_next = np.append(own_places[1:], len(processed.ids)) - 1
        own_positions = np.clip(own_places[previous] + positions - places[previous], 0, last_before_next[previous])
        return Images(
            key=~(int.from_bytes(key[:8], "big") >> 1),
            start=start,
            end=end,
            pixels={name: value for name, value in processed.inputs.items() if name not in of_tokens},
            per_token={name: processed.inputs[name][0, own_positions] for name in of_tokens},
        )

    def example_row(self) -> Row:
        """A small image that is not square, with a few words."""
        image = self._pillow.linear_gradient("L").resize((224, 56)).convert("RGB")
        return {"prompt": [{"role": "user", "content": "Say what this picture shows."}], "image": image}


class _Listener:
    """Stands in for a processor's tokenizer, to learn the text with its images spelt out."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self.text = tokenizer, ""

    def __call__(self, text: Any, **options: Any) -> Any:
        self.text = text if isinstance(text, str) else text[0]
        return self._tokenizer(text, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)


def _opened(messages: list[Message], count: int) -> list[Message]:
    first = next((message for message in messages if message["role"] == "user"), None)
    opening = [{"type": "image"}] * count
    return [
        {**each, "content": [*opening, {"type": "text", "text": each["content"]}]} if each is first else each
        for each in messages
    ]


def _emptied(message: Message) -> Message:
    if not isinstance(message["content"], list):
        return message
    return {**message, "content": [{"type": "image"} if p["type"] == "image" else p for p in message["content"]]}
