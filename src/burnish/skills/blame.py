"""Errors that name the part at fault."""

import difflib
from collections.abc import Iterable


class SkillError(ValueError):
    """Something is wrong with a part of an agent, which the message names."""


class UnknownSensor(AttributeError):
    def __init__(self, name: str, known: Iterable[str]) -> None:
        super().__init__(f"There is no sensor {not_among(name, known)}")


def not_among(name: object, known: Iterable[str]) -> str:
    """The end of a sentence about a name that is not known."""
    known = list(known)
    if close := difflib.get_close_matches(str(name), known, n=1):
        return f"`{name}`. Did you mean `{close[0]}`?"
    return f"`{name}`. There are: {', '.join(known) or 'none'}."


class Blame:
    """A reusable `with` block, which puts an error down to `who` unless a block inside it has found the culprit."""

    def __init__(self, who: str) -> None:
        self.who = who

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, SkillError):
            raise self.of(error) from error

    def of(self, error: Exception) -> SkillError:
        speaks_for_itself = type(error) in (ValueError, UnknownSensor)
        return SkillError(f"{self.who}: {'' if speaks_for_itself else f'{type(error).__name__}: '}{error}")
