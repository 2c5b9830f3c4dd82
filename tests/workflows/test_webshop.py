"""WebShop cannot be installed without its data, so this plays a stand-in with the interface of `WebAgentTextEnv`."""

import asyncio
import random
import sys
from types import SimpleNamespace

import pytest

from tests.workflows.plays import act, built_in, closing, episode, seen


class WebAgentTextEnv:
    def __init__(self, observation_mode, server=None, session_prefix="", **catalogue):
        self.server = server or SimpleNamespace(goals=["hat", "mug"], user_sessions={}, price=random.random(), sent=[])
        self.prefix, self.session = session_prefix, "first"

    def reset(self, session):
        self.session = f"{self.prefix}{session}"
        self.server.user_sessions[self.session] = {"goal": self.server.goals[session], "item": None}
        return f"Buy a {self.server.goals[session]} for {self.server.price}", None

    def step(self, action):
        self.server.sent.append(action)
        session = self.server.user_sessions[self.session]
        if action == "click[buy now]":
            return "Thanks", 1.0 if session["item"] == session["goal"] else 0.25, True, None
        session["item"] = action.removeprefix("search[").removesuffix("]")
        return "Results", 0, False, None

    def get_available_actions(self):
        return {"has_search_bar": True, "clickables": ["search", "buy now"]}


def test_shoppers_share_a_catalogue_but_not_a_basket(monkeypatch):
    from burnish.workflows import webshop

    monkeypatch.setitem(sys.modules, "web_agent_site", SimpleNamespace(__spec__=__spec__))
    monkeypatch.setitem(sys.modules, "web_agent_site.envs.web_agent_text_env", sys.modules[__name__])
    state = random.getstate()

    async def shop(goal, *actions):
        async with closing(built_in("webshop")) as workflow:
            return await episode(workflow, {"goal": goal}, act(*actions, "click[buy now]"))

    async def group():
        return await asyncio.gather(shop(1, "Search[mug]", "buy", "search[ <r>]"), shop(1, "buy", "search[hat]"))

    (right, model), (wrong, _) = asyncio.run(group())
    assert (right["reward"], right["success"], wrong["reward"], wrong["success"]) == (1, 1, 0.25, 0)
    assert seen(model)[1] == f"Buy a mug for {random.Random(0).random()}\n\nActions: search[keywords], click[buy now]"
    assert random.getstate() == state
    server = webshop._server(None, True, None)
    assert set(server.sent) == {"search[mug]", "search[hat]", "click[buy now]"} and not server.user_sessions
    with pytest.raises(ValueError, match="from 0 to 1"):
        asyncio.run(shop(2))
