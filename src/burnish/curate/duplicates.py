"""Drop copies of earlier rows, in time and memory that grow with the rows however alike they are.

Rows and texts wait on disk. Memory holds only each row's MinHash band keys and byte counts, about 250 bytes. Sorting a
band brings equal keys together, and a row takes just a few candidates from each bucket.
"""

import zlib
from array import array
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnish.curate.content import (
    Content,
    canonical,
    content_in,
    deciding_columns,
    get_compared_columns,
    get_identity,
    squeezed,
    standard,
)
from burnish.curate.items import Bench, Item, Spool
from burnish.curate.likeness import is_near_duplicate
from burnish.curate.options import CleanOptions
from burnish.curate.shingles import Corpus, Shingles
from burnish.data.formats import Row
from burnish.extras import require

_SIMILAR_ROWS_NOTE = "Rows that were kept, but differ from another only in case or spacing (see `--duplicates near`)"
_WIDTH = 6  # bytes in a shingle: a word of English, or two characters of Chinese
# Half the bands hash only uncommon shingles, so that they tell rows apart that share a long template. The others hash
# all, and find the copies of a row that is itself common.
_BANDS, _RARE_HASHES, _ALL_HASHES = 16, 3, 4
_COMMON_SHARE, _COMMON_COUNT = 0.005, 16
_CANDIDATES = 6  # for a row
_BINS = 32
_BYTES_IN_A_WORD = 16  # generously
_CHUNK = 2**16  # pairs
_NOT_DIGITS = bytes(byte for byte in range(256) if byte not in b"0123456789")
_WEIGHTS = np.random.default_rng(0).integers(2**63, size=_ALL_HASHES + 1, dtype=np.uint64) | np.uint64(1)


def minhash() -> Any:
    return require("rensa", extra="studio", feature="Finding near-duplicates").RMinHash


def drop_duplicates(rows: Iterable[tuple[Item, Row]], bench: Bench, options: CleanOptions) -> Iterator[Item]:
    """`rows` has each item with its standard row."""
    is_near = options.duplicate_mode == "near"
    with Spool[Item](bench.folder) as items, Corpus(bench.folder, _WIDTH) as corpus:
        digests, loose_digests, salts, sizes = bytearray(), array("q"), array("I"), array("I")
        for item, standard_row in rows:
            items.append(item)
            row = item.row if options.columns else standard_row
            identity = get_identity(row, options.columns)
            digests += blake2b(identity.encode(), digest_size=8).digest()
            if is_near:
                content = _get_near_content(row, options)
                corpus.add(text := squeezed(content.texts))
                # Copies have equal frames and digits, so rows that differ in those need never meet.
                salts.append(zlib.crc32(text.translate(None, _NOT_DIGITS), zlib.crc32(content.frame.encode())))
                sizes.append(len(content.texts))
            elif options.duplicates is None:
                loose_digests.append(hash(_fold_identity(identity)))
        if not items:
            return

        candidates = np.full((len(items), _CANDIDATES if is_near else 1), -1, np.int32)
        _, firsts, groups = np.unique(np.frombuffer(digests, np.uint64), return_index=True, return_inverse=True)
        candidates[:, 0] = np.where(firsts[groups] < np.arange(len(items)), firsts[groups], -1)
        if is_near:
            _Sketches(corpus, np.asarray(salts), np.asarray(sizes), options).propose(candidates)
        elif loose_digests and (similar_count := len(firsts) - len(np.unique(loose_digests))):
            bench.notes[_SIMILAR_ROWS_NOTE] += similar_count
        yield from _verify_candidates(items, candidates, bench, options)


def _fold_identity(identity: str) -> bytes:
    """Without ASCII case and whitespace, which JSON writes as escapes."""
    return (
        identity.encode().replace(b"\\n", b"").replace(b"\\t", b"").replace(b"\\r", b"").translate(None, b" ").lower()
    )


def _get_near_content(row: Row, options: CleanOptions) -> Content:
    """Columns that are not trained on must be equal, since they may be inputs."""
    if options.columns:
        return content_in(row, options.columns)
    text_columns = deciding_columns(row)
    content = content_in(row, text_columns)
    others = {name: row[name] for name in get_compared_columns(row, ignores_metadata=True) if name not in text_columns}
    return content._replace(frame=content.frame + canonical(others)) if others else content


def _compare_rows(first: Row, second: Row, options: CleanOptions) -> str | None:
    """`duplicate`, `near_duplicate` or None."""
    if not options.columns:
        first, second = standard(first), standard(second)
    if get_identity(first, options.columns) == get_identity(second, options.columns):
        return "duplicate"
    if options.duplicate_mode != "near":
        return None
    is_near = is_near_duplicate(_get_near_content(first, options), _get_near_content(second, options), options)
    return "near_duplicate" if is_near else None


def _verify_candidates(
    items: Spool[Item], candidates: NDArray[np.int32], bench: Bench, options: CleanOptions
) -> Iterator[Item]:
    """A row is compared only with rows that are kept, so a chain of small changes cannot drop a different row."""
    kept_as = np.arange(len(items), dtype=np.int32)
    for index, (item, has_any) in enumerate(zip(items, (candidates[:, 0] >= 0).tolist(), strict=True)):
        if has_any:
            row_candidates = candidates[index]
            for earlier in dict.fromkeys(kept_as[row_candidates[row_candidates >= 0]].tolist()):
                original = items[earlier]
                if reason := _compare_rows(original.row, item.row, options):
                    kept_as[index] = earlier
                    bench.drop(item, reason, f"of {original.source}")
                    break
        if not has_any or kept_as[index] == index:
            yield item


class _Sketches:
    def __init__(self, corpus: Corpus, salts: NDArray[Any], sizes: NDArray[Any], options: CleanOptions) -> None:
        self._keys = np.empty((1 + 2 * _BANDS, corpus.texts), np.uint32)
        self._bytes = np.empty((corpus.texts, _BINS), np.int16)  # they may wrap, as only differences count
        self._lengths = np.empty(corpus.texts, np.int64)
        self._only_adds = options.similarity is None
        batches, end = corpus.read(), 0
        is_rare = corpus.counts <= _COMMON_COUNT + _COMMON_SHARE * corpus.texts + corpus.counts.mean()
        for texts, shingles in batches:
            rows = slice(end, end := end + len(texts))
            self._keys[0, rows] = [zlib.crc32(text) for text in texts] ^ salts[rows]
            self._keys[1 : 1 + _BANDS, rows] = _band_keys(
                shingles.only(is_rare[shingles.cells()]), _RARE_HASHES, salts[rows]
            )
            self._keys[1 + _BANDS :, rows] = _band_keys(shingles, _ALL_HASHES, salts[rows])
            self._lengths[rows] = lengths = np.diff(shingles.offsets)
            bins = np.repeat(np.arange(len(texts)) * _BINS, lengths) + np.frombuffer(b"".join(texts), np.uint8) % _BINS
            self._bytes[rows] = np.bincount(bins, minlength=len(texts) * _BINS).reshape(-1, _BINS)
        share = max(options.max_added_share, 1 - (options.similarity or 1))
        self._slack = np.minimum(
            self._lengths,
            _BYTES_IN_A_WORD * options.max_added_words * sizes.astype(np.int64) + 3 * share * self._lengths,
        )

    def propose(self, candidates: NDArray[np.int32]) -> None:
        """Fill each row's free places with earlier rows: the first of its bucket, and the two just before it."""
        taken = (candidates[:, 0] >= 0).astype(np.int8)
        is_open = taken == 0  # an exact copy goes wherever its first went
        for keys in self._keys:
            rows = np.flatnonzero(is_open).astype(np.uint64)
            order = np.sort(keys[is_open].astype(np.uint64) << np.uint64(32) | rows)
            members, places = (order & np.uint64(2**32 - 1)).astype(np.int64), np.arange(len(order))
            begins = np.append(True, np.diff(order >> np.uint64(32)) != 0)
            firsts = np.maximum.accumulate(np.where(begins, places, 0))
            for partners, is_new in ((firsts, ~begins), *((places - back, places - back > firsts) for back in (1, 2))):
                later, earlier = members[is_new], members[partners[is_new]]
                for start in range(0, len(later), _CHUNK):
                    self._offer(later[start : start + _CHUNK], earlier[start : start + _CHUNK], candidates, taken)

    def _offer(self, later: NDArray[Any], earlier: NDArray[Any], candidates: NDArray[Any], taken: NDArray[Any]) -> None:
        fits = np.abs(self._lengths[later] - self._lengths[earlier]) <= self._slack[later]
        fits &= taken[later] < _CANDIDATES
        later, earlier = later[fits], earlier[fits]
        if self._only_adds:  # then one row has at least as many of every byte as the other
            more = self._bytes[later] - self._bytes[earlier]
            fits = (more >= 0).all(1) | (more <= 0).all(1)
            later, earlier = later[fits], earlier[fits]
        is_new = (candidates[later] != earlier[:, None]).all(1)
        later, earlier = later[is_new], earlier[is_new]
        candidates[later, taken[later]] = earlier
        taken[later] += 1


def _band_keys(shingles: Shingles, hashes: int, salts: NDArray[Any]) -> NDArray[Any]:
    """`[bands, texts]`, each from this many MinHash values."""
    offsets = shingles.offsets.astype(np.uint64)
    matrix = minhash().digest_matrix_from_flat_token_hashes(shingles.hashes, offsets, _BANDS * hashes, hashes)
    values = np.array(matrix.to_rows(), np.uint64).reshape(len(salts), _BANDS, hashes)
    return ((values @ _WEIGHTS[:hashes] + salts[:, None] * _WEIGHTS[-1]) >> np.uint64(32)).T
