"""WebShop: find and buy the product that an instruction describes."""

import importlib
import importlib.util
import random
import re
import threading
import uuid
from functools import cache, partial
from typing import Any

from burnish.data.formats import Row
from burnish.declare import check
from burnish.extras import MissingExtraError
from burnish.workflows.inputs import index_in
from burnish.workflows.text_environment import TextEnvironment

_INSTRUCTIONS = (
    "You shop on a website for the product in the instruction. The actions are search[keywords] and click[button]. "
    "Choose the product's options before you click[buy now]."
)
_ACTION = re.compile(r"(search|click)\[\s*(\S.*)\]", re.IGNORECASE)
_SIZES = (100, 1000, 100_000, None)  # that WebShop builds a search index for

# The catalogue takes gigabytes, so a process's episodes share it. Its code was not written for threads.
_lock = threading.Lock()


class WebShop(TextEnvironment):
    """The reward is WebShop's score of the purchase, from 0 to 1."""

    columns = ("goal",)

    def __init__(
        self,
        num_products: int | None = None,
        human_goals: bool = True,
        file_path: str | None = None,
        max_turns: int = 15,
        **options: Any,
    ) -> None:
        if importlib.util.find_spec("web_agent_site") is None:
            raise MissingExtraError(
                "The `webshop` workflow needs WebShop, which is not on PyPI. "
                "Set up https://github.com/princeton-nlp/WebShop, and add its folder to PYTHONPATH."
            )
        check(num_products in _SIZES, f"`num_products` is {num_products!r}, but must be 100, 1000, 100000 or unset.")
        super().__init__(partial(_Shopper, num_products, human_goals, file_path), max_turns=max_turns, **options)

    @staticmethod
    def check_row(row: Row) -> None:
        index_in(row, "goal")


def _browser(**options: Any) -> Any:
    module = importlib.import_module("web_agent_site.envs.web_agent_text_env")
    return module.WebAgentTextEnv(observation_mode="text_rich", **options)


@cache
def _server(num_products: int | None, human_goals: bool, file_path: str | None) -> Any:
    # Loading draws prices from the global generator, and reseeds it. Every explorer must have the same shop.
    state = random.getstate()
    random.seed(0)
    try:
        source = {"file_path": file_path} if file_path else {}
        return _browser(num_products=num_products, human_goals=human_goals, **source).server
    finally:
        random.setstate(state)


class _Shopper:
    instructions = _INSTRUCTIONS

    def __init__(self, *catalogue: Any) -> None:
        with _lock:
            # The server names a session by its goal, so a group's episodes would otherwise share one basket.
            self._shop = _browser(server=_server(*catalogue), session_prefix=uuid.uuid4().hex)

    def reset(self, row: Row, seed: int) -> str:
        goal, count = index_in(row, "goal"), len(self._shop.server.goals)
        check(goal < count, f"`goal` is {goal}, but this shop's go from 0 to {count - 1}.")
        with _lock:
            self.close()
            return self._seen(self._shop.reset(session=goal)[0])

    def step(self, action: str) -> tuple[str, float, bool]:
        parts = _ACTION.fullmatch(action)
        with _lock:
            # A search that begins with <r>, <a>, <c> or <q> is a command to the server.
            if not parts or re.match(r"<\w>", parts[2]):
                return self._seen("That is not an action."), 0.0, False
            observation, reward, done, _ = self._shop.step(f"{parts[1].lower()}[{parts[2].strip()}]")
            return self._seen(observation), reward, done

    def close(self) -> None:
        self._shop.server.user_sessions.pop(self._shop.session, None)

    def _seen(self, observation: str) -> str:
        available = self._shop.get_available_actions()
        actions = ["search[keywords]"] * available["has_search_bar"]
        actions += [f"click[{name}]" for name in available["clickables"] if name != "search"]
        return f"{observation.strip()}\n\nActions: {', '.join(actions)}"
