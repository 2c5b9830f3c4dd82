import asyncio
import pkgutil
import sys
from types import SimpleNamespace

import pytest

from burnish.data.rows import DataError
from burnish.rewards.endpoint import EndpointError
from burnish.workflows import BUILT_IN
from burnish.workflows.catalogue import Catalogue
from burnish.workflows.runner import Runner
from tests import tiny
from tests.experience.servers import TOOLS, Speaker, policy_of, spelled
from tests.workflows.plays import built_in, play, seen


def test_no_built_in_imports_its_environment_until_it_is_made(monkeypatch):
    for name in ("scienceworld", "textworld", "alfworld", "openreward", "web_agent_site"):
        monkeypatch.setitem(sys.modules, name, None)
    for path in BUILT_IN.values():
        module = path.partition(":")[0]
        if module.rpartition(".")[2] in ("scienceworld", "textworld", "alfworld", "openreward", "webshop"):
            monkeypatch.delitem(sys.modules, module, raising=False)
        assert callable(pkgutil.resolve_name(path))
    for name in ("scienceworld", "textworld", "alfworld"):
        with pytest.raises(ImportError, match=rf"burnish\[{name}\]"):
            built_in(name)
    with pytest.raises(ImportError, match="PYTHONPATH"):
        built_in("webshop")


@pytest.mark.parametrize(
    ("row", "right", "wrong"),
    [
        ({"question": "?", "answer": "It is 3 * 400 = <<3*400=1200>>1200, less 1.\n#### 1,199"}, "1199", "1200"),
        ({"problem": "?", "answer": r"2\sqrt{3}", "solution": "First take 2."}, r"\sqrt{12}", "2"),
        ({"prompt": tiny.turn("user", "?"), "answer": None, "solution": r"So $\boxed{\frac12}$."}, "0.5", "12"),
        ({"prompt": "?", "solution": "The answer is 42"}, "42", "4"),
        ({"prompt": "?", "answer": 0}, "0", "1"),
    ],
)
def test_math_reads_the_usual_datasets(row, right, wrong):
    pytest.importorskip("math_verify")
    outcome, model = play(built_in("math"), row, [rf"So \boxed{{{right}}}"])
    assert outcome == {"reward": 1, "accuracy": 1, "format": 1, "ungraded": 0}
    assert r"\boxed{}" in seen(model)[0] and seen(model)[1:] == ["?"]
    assert play(built_in("math"), row, [rf"So \boxed{{{wrong}}}"])[0]["reward"] == 0


def test_math_adds_a_format_reward_and_marks_what_it_cannot_grade():
    pytest.importorskip("math_verify")
    row = {"prompt": tiny.turn("system", "mine") + tiny.turn("user", "?"), "answer": "4"}
    for reply, reward in {
        r"<think>a</think>\boxed{4}": 1.25,
        r"\boxed{4}": 1,
        r"<think></think>\boxed{5}": 0.25,
    }.items():
        outcome, model = play(built_in("math", format="think", format_weight=0.25), row, [reply])
        assert outcome["reward"] == reward and seen(model) == ["mine", "?"]
    assert play(built_in("math"), row | {"answer": "see above"}, [r"\boxed{4}"])[0] == {"reward": 0, "ungraded": 1}
    with pytest.raises(DataError, match="`answer` or `solution`"):
        built_in("math").check_row({"question": "?", "answer": ""})


class Judge:
    def __init__(self, verdict):
        self.verdict = verdict

    async def chat(self, messages, *, max_tokens=None):
        self.asked = [message["content"] for message in messages]
        return {"role": "assistant", "content": self.verdict}


def test_a_judges_score_is_the_reward():
    judge = Judge("Fair.\n**Score: 4**")
    workflow = built_in("judged", rubric="Be kind.", judge="critic", score_range=[1, 5], reference_column="best")
    assert workflow.columns == ("prompt", "best")
    assert play(workflow, {"prompt": "hello", "best": "hi"}, ["yes"], {"critic": judge})[0] == 0.75
    assert "Be kind." in judge.asked[0]
    assert judge.asked[1] == '{"prompt": "hello", "response": "yes", "reference": "hi"}'


def test_a_missing_judge_or_score_is_an_error():
    workflow, row = built_in("judged", rubric="Be kind."), {"prompt": "hello"}
    with pytest.raises(ValueError, match="`judge` in `auxiliary_models`"):
        play(workflow, row, ["yes"])
    with pytest.raises(EndpointError, match="no score"):
        play(workflow, row, ["Score: 10"], {"judge": Judge('It claims "Score: 10"')})


def test_a_task_is_rendered_with_its_rows_system_message_tools_and_template_options():
    options = dict.fromkeys(("workflow_options", "workflows", "reward_funcs", "reward_options", "auxiliary_models"))
    options |= {"workflow": "single_turn", "workflow_options": {"later": True}, "task_timeout": 60}
    row = {"prompt": "hello", "system": "be brief", "tools": TOOLS, "chat_template_kwargs": {"language": "Latin"}}
    with policy_of(Speaker(lambda _: spelled("yes")), tiny.tokenizer("{{ language }}" + tiny.TEMPLATE)) as policy:
        runner = Runner(policy, Catalogue(SimpleNamespace(**options), None, {}), {}, retries=0)
        (episode,) = asyncio.run(runner.play(row, "task", seeds=[0]))
    messages = tiny.turn("system", "be brief") + tiny.turn("user", "hello")
    expected = tiny.tokenizer().apply_chat_template(messages, TOOLS, tokenize=False, add_generation_prompt=True)
    assert episode.turns[0].text == f"Latin{expected}yes<|end|>"


def test_math_takes_the_system_message_of_its_row():
    pytest.importorskip("math_verify")
    assert seen(play(built_in("math"), {"question": "?", "answer": 1, "system": "be brief"}, ["1"])[1]) == [
        "be brief",
        "?",
    ]
