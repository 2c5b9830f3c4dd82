"""A reward for wording close to a reference."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from burnish.extras import require
from burnish.rewards.inputs import Completion, answer_of, column_of

_NO_SYNONYMS = SimpleNamespace(synsets=lambda word: [])
_LONGEST_WORD = 100  # the stemmer recurses on some letters


@dataclass
class _MeteorReward:
    __name__ = "meteor_reward"
    column: str
    synonyms: bool

    def __call__(self, completions: Sequence[Completion], **columns: Any) -> list[float | None]:
        rows = zip(completions, column_of(columns, self.column, self.__name__), strict=True)
        return [self._score(completion, reference) if reference else None for completion, reference in rows]

    def _score(self, completion: Completion, reference: Any) -> float:
        from nltk.corpus import wordnet
        from nltk.tokenize import wordpunct_tokenize  # unlike `word_tokenize`, it needs no data
        from nltk.translate.meteor_score import meteor_score

        references = [reference] if isinstance(reference, str) or isinstance(reference[0], dict) else reference
        words, *wanted = (
            [word[:_LONGEST_WORD] for word in wordpunct_tokenize(answer_of(each))] for each in (completion, *references)
        )
        return meteor_score(wanted, words, wordnet=wordnet if self.synonyms else _NO_SYNONYMS)


def get_meteor_reward(column: str = "reference", synonyms: bool = False) -> _MeteorReward:
    """METEOR against the best reference in `column`. Words match by stem, and with `synonyms` through WordNet too."""
    nltk = require("nltk", extra="text", feature="`get_meteor_reward`")
    if synonyms:
        try:
            nltk.corpus.wordnet.ensure_loaded()
        except LookupError as error:
            raise LookupError(
                "`synonyms=True` needs WordNet. Install it with `python -m nltk.downloader wordnet omw-1.4`."
            ) from error
    return _MeteorReward(column, synonyms)
