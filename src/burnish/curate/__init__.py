"""Data curation. Its parts are imported on use, so that help is quick."""

from typing import TYPE_CHECKING, Any

from burnish.imports import exported

if TYPE_CHECKING:
    from burnish.curate.api import clean, compare, convert, plan, score, select, synthesize
    from burnish.curate.comparing import Comparison
    from burnish.curate.pipeline import Pipeline, Result
    from burnish.curate.store import query

__all__ = [
    "Comparison",
    "Pipeline",
    "Result",
    "clean",
    "compare",
    "convert",
    "plan",
    "query",
    "score",
    "select",
    "synthesize",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return exported(name, __name__, ("store", "api"))


def __dir__() -> list[str]:
    return __all__
