"""Find the prompts of evaluation sets inside other rows."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from burnish.curate.content import Content, content_of, numbers, runs, words
from burnish.curate.items import Item

_RUN = 5  # words
_MOST_SHARING = 20  # prompts; a run that more have is a template's, and so is one that more than 1% have


class Overlap:
    """It holds the evaluation sets' prompts in memory."""

    def __init__(self, items: Iterable[Item], share: float) -> None:
        self._whole: dict[tuple[str, ...], str] = {}
        for item in items:
            if asked := tuple(words(content_of(item.row).request)):
                self._whole.setdefault(asked, item.source)
        self._prompts = list(self._whole)
        holders: defaultdict[int, list[int]] = defaultdict(list)
        for index, asked in enumerate(self._prompts):
            for run in set(map(hash, runs(asked, _RUN))):
                holders[run].append(index)
        most = min(_MOST_SHARING, max(1, len(self._prompts) // 100))
        self._holders = {run: each for run, each in holders.items() if len(each) <= most}
        own = Counter(index for each in self._holders.values() for index in each)
        self._needed = {index: share * count for index, count in own.items()}

    def source_of(self, content: Content) -> str | None:
        """Of a prompt that the row has word for word, or mostly and with all its numbers."""
        texts = [words(text) for text in content.texts]
        for text in texts:
            if source := self._whole.get(tuple(text)):
                return source
        said = [word for text in texts for word in text]
        shared = self._holders.keys() & set(map(hash, runs(said, _RUN)))
        for index, count in Counter(index for run in shared for index in self._holders[run]).most_common():
            asked = self._prompts[index]
            # What is left of a prompt without its template may be too little to go by.
            if count >= max(self._needed[index], 2) and _mostly_within(asked, said):
                return self._whole[asked]
        return None


def _mostly_within(asked: tuple[str, ...], said: list[str]) -> bool:
    missing = Counter(asked) - Counter(said)
    return not numbers(missing) and missing.total() <= len(asked) // 10
