"""The error that bad data raises, and JSON parsing that raises it."""

import json
from typing import Any


class DataError(ValueError):
    """A dataset, or a row of it, cannot be trained on."""


def parse_json(text: str, subject: str) -> Any:
    """`subject` begins the error message."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{subject} is not valid JSON ({error})") from None
