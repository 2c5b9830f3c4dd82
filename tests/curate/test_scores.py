import json
import math
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

from burnish.cli import main
from burnish.curate import query, score, select
from burnish.curate.options import RatingOptions
from burnish.data.sample import IGNORE, Sample
from tests import tiny
from tests.curate.helpers import last_text, read, reasons, sentence


def scores(result, name):
    return [row["_scores"].get(name) for row in result.dataset]


def test_loss_is_the_models_own_on_the_answer(model_dir):
    asked, said = tiny.turn("user", "what is two plus two"), tiny.turn("assistant", "four")
    rows = [{"messages": asked + said}, {"prompt": asked, "chosen": said, "rejected": tiny.turn("assistant", "no")}]
    result = score([*rows, {"text": "the cat " * 2000}], model=model_dir)
    tokenizer = tiny.tokenizer()
    prompt = tokenizer.encode("<|start|>user\nwhat is two plus two<|end|>\n<|start|>assistant\n")
    ids = np.array(prompt + tokenizer.encode("four<|end|>\n"))
    sample = Sample(ids, np.where(np.arange(len(ids)) < len(prompt), IGNORE, ids))
    loss = -tiny.plain_logps(AutoModelForCausalLM.from_pretrained(model_dir), sample).mean().item()
    assert scores(result, "loss") == [pytest.approx(loss, rel=1e-5)] * 2 + [None]
    assert scores(result, "difficulty")[0] == pytest.approx(1 - math.exp(-loss))
    assert "row 2: it has 6,001 tokens" in str(result)
    assert result.dataset[0]["_provenance"]["model_made"]["loss"] == model_dir


def test_pass_rate_counts_what_the_rewards_gave(policy_dir):
    given = []

    def below(completion_ids, limit, **_):
        given.extend(rewards := [float(ids[0] < each) for ids, each in zip(completion_ids, limit, strict=True)])
        return rewards

    rows = [{"prompt": "the cat", "limit": limit} for limit in (0, 200, 999)]
    options = {"model": policy_dir, "reward_funcs": [below], "num_generations": 16, "max_new_tokens": 1}
    result = score(rows, **options)
    rate = np.mean(given[16:32])
    assert 0 < rate < 1 and scores(result, "pass_rate") == [0, rate, 1]
    assert scores(result, "learnability") == pytest.approx([0, 2 * np.std(given[16:32]), 0])
    assert scores(score(rows, batch_size=1, **options), "pass_rate") == [0, rate, 1]
    with pytest.raises(ValueError, match="`below` cannot be called"):
        score([{"prompt": "the"}], **options)


def test_quality_comes_from_a_judge_that_gets_no_other_key(server):
    server.speak = lambda request: json.loads(last_text(request))["response"]
    rows = [{"prompt": "q", "completion": said, "quality": "mine"} for said in ("Score: 8", "Score: 0", "Fine.")]
    options = {"judge_model": "judge", "judge_base_url": server.url}
    result = score(rows, **options)
    assert scores(result, "quality") == [0.8, 0, None] and list(result.dataset["quality"]) == ["mine"] * 3
    assert {request["key"] for request in server.requests} == {"Bearer no-key"}
    with pytest.raises(ValueError, match="None of 1 rows could be scored for quality"):
        score(rows[2:], **options)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"temperature": 0}),
        ({"judge_temperature": 0.7}, {"temperature": 0.7}),
        ({"request_options": {"temperature": None, "reasoning_effort": "low"}}, {"reasoning_effort": "low"}),
        ({"judge_request_options": {"reasoning_effort": "low"}}, {"temperature": 0, "reasoning_effort": "low"}),
    ],
)
def test_judge_requests_have_its_temperature_and_request_options(server, options, expected):
    server.speak = lambda request: "Score: 8"
    result = score([{"prompt": "q", "completion": "a"}], judge_model="judge", judge_base_url=server.url, **options)
    (request,) = server.requests
    assert {name: request[name] for name in ("temperature", "reasoning_effort") if name in request} == expected
    assert "reasoning_effort" not in result.dataset[0]["_provenance"]["steps"][0]


def test_request_options_reach_a_judge_only_on_the_same_server():
    url, extra_fields = "http://127.0.0.1:1/v1", {"user": "secret"}
    options = {"model": "m", "base_url": url, "request_options": extra_fields, "judge_model": "judge"}
    for judge_url, expected in ((url, extra_fields), ("http://127.0.0.1:2/v1", None), (None, None)):
        assert RatingOptions(**options, judge_base_url=judge_url).get_judge_options().request_options == expected
    with pytest.raises(ValueError, match="`judge_request_options` needs `judge_base_url`"):
        RatingOptions(judge_model="judge", judge_request_options=extra_fields)
    with pytest.raises(ValueError, match="Use `judge_temperature`"):
        RatingOptions(judge_model="judge", temperature=0.5)


def test_diversity_is_the_rarity_of_a_rows_wording():
    rows = [{"text": sentence(seed)} for seed in (0, 0, 1, 2)]
    assert scores(score(rows), "diversity") == pytest.approx([0.5, 0.5, 1, 1], abs=0.01)


def scored(*values):
    return [{"text": sentence(seed), "n": str(seed), "_scores": own} for seed, own in values]


def test_select_ranks_by_weighted_scaled_scores():
    rows = scored((0, {"quality": 0.2}), (1, {"quality": 0.6}), (4, {"quality": 1.0}), (2, {}))
    result = select(rows, count=3, weights={"quality": 3, "n": -1})
    assert list(result.dataset["n"]) == ["4", "1", "0"] and reasons(result) == {3: "not_selected"}
    assert scores(result, "priority") == [3 / 4, (1.5 + 0.75) / 4, 1 / 4]


def test_select_passes_over_what_it_has_round_by_round():
    rows = scored(*((seed, {"quality": 1 - at / 10}) for at, seed in enumerate((0, 0, 1, 2, 3))))
    rows[1]["text"] += " and so on"
    first = select(rows, "first.jsonl", count=2)
    second = select(rows, count=1, rounds=2, after=["first.jsonl"])
    assert (list(first.dataset["n"]), list(second.dataset["n"])) == (["0", "1"], ["2", "3"])
    assert scores(second, "round") == [2, 3]
    assert reasons(second) == {0: "selected_before", 1: "not_selected", 2: "selected_before"}


def test_scores_can_be_queried(capsys):
    pytest.importorskip("sqlalchemy")
    rows = scored((0, {"it's": 0.25}), (1, {"it's": 0.5}))
    for output in ("a.jsonl", "b.parquet"):
        select(rows, output, count=2, weights={"n": 1}, store="scores.sqlite")
    sql = "SELECT source, value FROM burnish_rows JOIN burnish_scores USING (dataset, position) "
    sql += "WHERE name = 'it''s' AND dataset LIKE '%a.jsonl' ORDER BY position"
    with closing(sqlite3.connect("scores.sqlite")) as connection:
        assert connection.execute(sql).fetchall() == [("dataset, row 1", 0.5), ("dataset, row 0", 0.25)]
    main(["data", "query", "scores.sqlite", sql])
    assert list(map(json.loads, capsys.readouterr().out.splitlines())) == query("a.jsonl", sql)
    with pytest.raises(OSError, match="readonly"):
        query("scores.sqlite", "DELETE FROM burnish_rows")
    assert len(read("a.jsonl")) == 2
