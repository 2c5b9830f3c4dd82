"""The program that `Grader` starts: one JSON request per line in, one verdict per line out."""

import faulthandler
import json
import os
import sys
from functools import lru_cache
from typing import Any

from latex2sympy2_extended import NormalizationConfig
from math_verify import LatexExtractionConfig, parse, verify

_ANSWER_FORMAT = LatexExtractionConfig(
    normalization_config=NormalizationConfig(units=True), boxed_match_priority=0, try_extract_without_anchor=False
)


@lru_cache(maxsize=2**16)
def _gold(solution: str) -> list[Any]:
    return parse(solution, parsing_timeout=10)


def _grade(solution: str, answer: str) -> tuple[float | None, str, str]:
    if not (gold := _gold(solution)):
        return None, "[unparseable]", "[skipped]"
    found = parse(answer, extraction_config=[_ANSWER_FORMAT], extraction_mode="first_match", parsing_timeout=10)
    return float(verify(gold, found, timeout_seconds=5)), _shown(gold), _shown(found) if found else "[unparseable]"


def _shown(parsed: list[Any]) -> str:
    try:
        return str(parsed)
    except (ValueError, RecursionError):  # too many digits, or too deep
        return "[too large to show]"


def main() -> None:
    verdicts, sys.stdout = sys.stdout, sys.stderr
    print("ready", file=verdicts, flush=True)
    silence = os.open(os.devnull, os.O_WRONLY)
    for line in sys.stdin:
        solution, answer, seconds = json.loads(line)
        # This watchdog needs no interpreter lock, so it ends even a computation that is stuck in C.
        faulthandler.dump_traceback_later(seconds, exit=True, file=silence)
        verdict = _grade(solution, answer)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(verdict), file=verdicts, flush=True)


if __name__ == "__main__":
    main()
