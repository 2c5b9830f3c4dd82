"""Show text from users and models on a terminal."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Text from a dataset or a model must not steer the terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)
