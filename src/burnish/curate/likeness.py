"""Decide whether one row is a copy of another. MinHash only proposes which to compare."""

import re

from burnish.curate.content import Content, numbers, runs, words
from burnish.curate.options import CleanOptions

_INDENT = re.compile(r"^[ \t]*(?=\S)", re.MULTILINE)  # of each line that is not blank
_SHORT = 6  # words; up to here, any added word makes another text
_TURNING = frozenset(
    ("not", "no", "never", "cannot", "t", "without", "except", "!=", *"不没沒未非无無别+*/=<>%^\xd7\xf7\u2212")
)
_PUNCTUATION = frozenset(".,:;!?'\"\u201c\u201d\u2026\u3002\u3001\uff0c\uff01\uff1f")


def is_near_duplicate(first: Content, second: Content, options: CleanOptions) -> bool:
    """Each text is compared alone, so what two rows share hides no difference."""
    if first.frame != second.frame or len(first.texts) != len(second.texts):
        return False
    differing = sorted(
        (pair for pair in zip(first.texts, second.texts, strict=True) if pair[0] != pair[1]),
        key=lambda pair: len(pair[0]),
    )
    growing = set()
    for pair in differing:
        if _differs_in_indentation(*pair):
            return False
        one, other = map(words, pair)
        if one == other or (options.similarity and _is_similar(one, other, options.similarity)):
            continue
        growing.add(len(one) < len(other))
        shorter, longer = sorted((one, other), key=len)
        if (len(growing) > 1 and not options.similarity) or not _only_adds(shorter, longer, options):
            return False
    return True


def _differs_in_indentation(first: str, second: str) -> bool:
    """Text with another number of lines was wrapped again, and its indentation is not comparable."""
    first_indents, second_indents = _INDENT.findall(first), _INDENT.findall(second)
    return len(first_indents) == len(second_indents) > 1 and first_indents != second_indents


def _only_adds(shorter: list[str], longer: list[str], options: CleanOptions) -> bool:
    """Whether `longer` is `shorter` with a few more words, which do not plainly change what it says."""
    added, matched = [], 0
    for word in longer:
        if matched < len(shorter) and word == shorter[matched]:
            matched += 1
        else:
            added.append(word)
    if matched < len(shorter) or numbers(added) or not _TURNING.isdisjoint(added):
        return False
    length, new = (sum(word[0].isalnum() for word in each) for each in (shorter, added))
    allowed = min((length - _SHORT) / 2, options.max_added_words + options.max_added_share * length)
    if not new:  # a sign alone may be a minus
        return len(added) <= allowed and _PUNCTUATION.issuperset(added)
    return max(new, len(added) - new) <= allowed


def _is_similar(one: list[str], other: list[str], threshold: float) -> bool:
    ours, theirs = set(runs(one, 3)), set(runs(other, 3))
    return numbers(one) == numbers(other) and len(ours & theirs) >= threshold * len(ours | theirs) > 0
