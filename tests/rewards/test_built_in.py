import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification

from burnish import rewards
from tests import tiny


def copied(reward):
    return pickle.loads(pickle.dumps(reward))


def test_importing_loads_nothing_heavy():
    heavy = "{'torch', 'transformers', 'nltk', 'sympy', 'openai'}"
    code = f"import sys, burnish.rewards; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_every_reward_has_a_command_line_name():
    assert {*rewards.BUILT_IN, "BUILT_IN", "get_pairwise_judge"} == set(rewards.__all__)  # that one is no reward
    punish = rewards.BUILT_IN["get_soft_overlong_punishment"]()
    assert punish(completion_ids=[[0] * 1024, [0] * 1152]) == [0, -0.5]


THOUGHTS = ["<think>a\nb</think>c\n", "<think></think>", " <think>a</think>", "<think>a", "<think><think></think>", ""]
IDS = [[], [1, 2], [1, 2, 3, 4], [1, 2, 1, 2, 1], [7] * 6, [7] * 9]


def test_form_rewards():
    assert rewards.think_format_reward(THOUGHTS) == [1, 1, 0, 0, 0, 0]
    parsed = [[{"role": "assistant", "reasoning_content": "a", "content": content}] for content in ("b", "")]
    assert rewards.think_format_reward(parsed) == [1, 0]
    assert copied(rewards.get_repetition_penalty_reward(2, -2))(IDS) == pytest.approx([0, 0, 0, -1, -1.6, -1.75])
    assert copied(rewards.get_soft_overlong_punishment(6, 2))(IDS) == [0, 0, 0, -0.5, -1, -1]
    with pytest.raises(ValueError, match="max_penalty"):
        rewards.get_repetition_penalty_reward(max_penalty=1)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("think_format_reward", None),
        ("get_repetition_penalty_reward", ()),
        ("get_soft_overlong_punishment", (8, 5)),
        ("get_soft_overlong_punishment", (5, 0)),
    ],
)
def test_form_rewards_are_trls(name, arguments):
    theirs = getattr(pytest.importorskip("trl.rewards"), name, None) or pytest.skip("not in this release of TRL")
    ours, theirs = (each if arguments is None else each(*arguments) for each in (getattr(rewards, name), theirs))
    batch = {"completions": [tiny.turn("assistant", text) for text in THOUGHTS], "completion_ids": IDS}
    assert (ours.__name__, ours(**batch)) == (theirs.__name__, theirs(**batch))


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("<answer> 8 / (3 - 8 / 3) </answer>", 1),  # 23.99999999999999 in floating point
        ("<answer>1</answer> no: <answer>\n8/(-8/3 + 3) = 24\n</answer> done", 1),
        (r"So $\boxed{8 \div (3 - 8 \div 3)}$.", 1),
        ("Let me see.\n8/(3-8/3)\n", 1),
        ("<think><answer>8/(3-8/3)</answer></think>", 0),
        ("8/(3-8/3) = 25", 0),
        ("8+8+3+3 = 24", 0),
        ("8*3", 0),
        ("8*3*8/8*3/3", 0),
        ("8*8/(3-3)", 0),
        ("8**8**3**3", 0),
        ("8(3)(8)(3)", 0),
        ("print(8/(3-8/3))", 0),
        pytest.param("(" * 195 + "8+8+3+3" + ")" * 195, 0, id="deep"),
        pytest.param("-" * 390 + "8+8+3+3", 0, id="signs"),
        pytest.param("<answer>\\boxed{" * 50_000 + "9" * 50_000, 0, id="flood"),
        ("", 0),
    ],
)
def test_countdown(answer, expected):
    completions = [answer, tiny.turn("assistant", answer), answer]
    found = rewards.countdown_reward(completions, nums=[[3, 3, 8, 8]] * 2 + [None], target=[24, 24.0, None])
    assert found == [expected, expected, None]


def test_tool_use_is_the_f1_of_the_calls():
    add, weather = {"name": "add", "arguments": {"a": 1}}, {"name": "weather", "arguments": {"city": "Rome"}}
    other_add = {"name": "add", "arguments": {"a": 2}}

    def made(*calls):
        return [{"role": "assistant", "tool_calls": [{"type": "function", "function": call}]} for call in calls]

    reward = copied(rewards.get_tool_use_reward())
    column = Dataset.from_dict({"calls": [[add, weather]]})["calls"][0]
    cases = [
        (made(weather, add), column, 1),
        (made(add), column, 2 / 3),
        (made(add, add, add), [add], 0.5),
        (made(other_add), [{"function": add}], 0),
        (made(add, other_add), ["add", add], 1),
        (made(add), '[{"name": "add", "arguments": "{\\"a\\": 1}"}]', 1),
        (made(add), [], 0),
        ("no call", [], 1),
        (made(add), None, None),
    ]
    completions, expected_calls, expected = zip(*cases, strict=True)
    assert reward(completions, expected_calls=expected_calls) == list(expected)
    with pytest.raises(ValueError, match="`tool_use_reward` needs the column 'expected_calls'"):
        reward(completions)


def test_meteor():
    pytest.importorskip("nltk")
    reward = copied(rewards.get_meteor_reward())
    completions = ["The cats sat.", "the cat", "", "y" * 5000, "a", "a"]
    references = ["the cat sat.", ["dog", "the cat sat down"], "a", "a", tiny.turn("assistant", "a"), None]
    # The harmonic mean, weighted 9 to 1 towards recall, less half the cube of chunks per match.
    expected = [1 - 0.5 / 4**3, 0.5 / 0.95 * (1 - 0.5 / 2**3), 0, 0, 0.5, None]
    assert reward(completions, reference=references) == pytest.approx(expected)


def test_meteor_uses_wordnet_only_when_asked(monkeypatch):
    nltk = pytest.importorskip("nltk")
    synset = SimpleNamespace(lemmas=lambda: [SimpleNamespace(name=lambda: "car")])
    wordnet = SimpleNamespace(ensure_loaded=lambda: None, synsets=lambda word: [synset])
    for corpus in (nltk.corpus, sys.modules["nltk.corpus"]):  # the first is a lazy copy
        monkeypatch.setitem(vars(corpus), "wordnet", wordnet)
    scores = [rewards.get_meteor_reward(synonyms=asked)(["auto"], reference=["car"]) for asked in (False, True)]
    assert scores == [[0], [0.5]]
    wordnet.ensure_loaded = lambda: nltk.data.find("corpora/absent")
    with pytest.raises(LookupError, match=r"nltk\.downloader wordnet"):
        rewards.get_meteor_reward(synonyms=True)


def test_label_match(tmp_path, tokenizer):
    names = {0: "sad", 1: "glad", 2: "mad"}
    config = tiny.model(id2label=names, max_position_embeddings=64).config
    classifier = AutoModelForSequenceClassification.from_config(config).eval()
    classifier.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    texts = [row["text"] for row in tiny.rows("text")] + ["cat dog " * 100]
    labels = [classifier(torch.tensor([tokenizer.encode(text)[:64]])).logits.argmax().item() for text in texts]
    assert len(set(labels)) > 1

    reward = copied(rewards.get_label_match_reward(str(tmp_path), batch_size=4))
    assert reward(texts, label=labels) == [1] * len(texts)
    assert reward(texts, label=["glad"] * len(texts)) == [label == 1 for label in labels]
    assert reward(["", "cat"], label=["sad", None]) == [0, None]
    with pytest.raises(ValueError, match="'happy', but the labels are"):
        reward(["cat"], label=["happy"])
