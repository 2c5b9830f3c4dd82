"""The Countdown game: reach a target with arithmetic on the given numbers."""

import ast
import operator
import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

from burnish.rewards.inputs import Completion, answer_of

_OPERATORS: dict[type, Callable[[Fraction, Fraction], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_SPELLINGS = {"\\times": "*", "\\cdot": "*", "\u00d7": "*", "\\div": "/", "\u00f7": "/", "\u2212": "-", "$": ""}
# The length bounds the depth of the tree and the size of every number in it.
_EQUATION = re.compile(r"([0-9+*/() -]{1,400})(?:= ?(-?[0-9]{1,400}))?")


def _equation(answer: str) -> str:
    answer = answer.rpartition("</think>")[2]
    marked = re.findall(r"<answer>([^<]*)</answer>", answer) or re.findall(r"\\boxed\{([^{}]*)\}", answer)
    text = marked[-1] if marked else answer.strip().rpartition("\n")[2]
    for spelling, sign in _SPELLINGS.items():
        text = text.replace(spelling, sign)
    return " ".join(text.split())


def _value(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(value=int(number)):
            return Fraction(number)
        case ast.UnaryOp(op=ast.USub()):
            return -_value(node.operand)
        case ast.BinOp() if type(node.op) in _OPERATORS:
            return _OPERATORS[type(node.op)](_value(node.left), _value(node.right))
    raise SyntaxError("not arithmetic")


def _solves(answer: str, nums: Sequence[int], target: float) -> bool:
    equation = _EQUATION.fullmatch(_equation(answer))
    if not equation or sorted(map(int, re.findall("[0-9]+", equation[1]))) != sorted(map(int, nums)):
        return False
    try:
        value = _value(ast.parse(equation[1], mode="eval").body)
    except (SyntaxError, ZeroDivisionError, MemoryError):  # the last is how the parser reports deep nesting
        return False
    return value == Fraction(str(target)) == Fraction(equation[2] or value)


def countdown_reward(
    completions: Sequence[Completion],
    nums: Sequence[Sequence[int] | None],
    target: Sequence[float | None],
    **kwargs: Any,
) -> list[float | None]:
    """1 if the answer's expression uses each of `nums` once and equals `target` exactly, else 0."""
    return [
        None if numbers is None or goal is None else float(_solves(answer_of(completion), numbers, goal))
        for completion, numbers, goal in zip(completions, nums, target, strict=True)
    ]
