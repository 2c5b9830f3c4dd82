import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import yaml

from burnish.cli import main
from burnish.curate import Pipeline, plan, synthesize
from tests import tiny
from tests.curate.helpers import KEY, bare, last_text, read, reasons, write


def as_number(completions, **_):
    return [float(each[0]["content"]) for each in completions]


def assert_no_key_is_written():
    assert not any(KEY.encode() in path.read_bytes() for path in Path().rglob("*") if path.is_file())


def in_turn(**replies):
    """Each prompt gets its replies, one after another."""
    waiting = {prompt: iter(each) for prompt, each in replies.items()}
    return lambda request: next(waiting[last_text(request).split()[-1]])


def test_best_of_n_makes_marked_rows_and_pairs(server):
    cut = {"message": {"content": "9"}, "finish_reason": "length"}
    rows = [{"prompt": prompt, "completion": "old", "id": "007"} for prompt in "abcd"]
    options = server.options | {"reward_funcs": [as_number], "num_generations": 3, "system": "Be brief."}
    replies = {"a": ["1", "3", cut], "b": ["0"] * 3, "c": ["2", "2.0", ""], "d": [400] * 3}
    server.speak = in_turn(**replies)
    result = synthesize(rows, "sft.jsonl", **options)
    first, _ = read("sft.jsonl")
    asked = tiny.turn("user", "a")
    assert bare([first]) == [{"prompt": asked, "completion": tiny.turn("assistant", "3"), "id": "007"}]
    assert first["_provenance"]["model_made"] == {"completion": "writer", "reward": "as_number"}
    assert reasons(result) == {1: "low_reward", 3: "no_reply"}
    assert "for Bearer [key]" in Path("sft.dropped.jsonl").read_text()
    assert server.requests[0]["messages"][0] == {"role": "system", "content": "Be brief."}
    assert {each["key"] for each in server.requests} == {f"Bearer {KEY}"}

    server.speak = in_turn(**replies)
    result = synthesize(rows, "pairs.jsonl", make="pairs", **options)
    (pair,) = read("pairs.jsonl")
    assert (pair["chosen"][0]["content"], pair["rejected"][0]["content"]) == ("3", "1")
    assert pair["_scores"] == {"reward": 3, "rejected_reward": 1} and reasons(result)[2] == "no_preference"
    assert_no_key_is_written()


def test_a_judge_ranks_and_tool_calls_arrive_as_templates_take_them(server):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": 0.3}'}}
    written = iter([{"message": {"tool_calls": [call]}, "finish_reason": "tool_calls"}, "No."])
    server.speak = lambda r: next(written) if r["model"] == "writer" else f"Score: {9 if '0.3' in last_text(r) else 2}"
    tools = [{"type": "function", "function": {"name": "f"}}]
    judge = {"judge_model": "judge", "judge_base_url": server.url}
    rows = [{"prompt": "q", "tools": json.dumps(tools)}]
    synthesize(rows, "out.jsonl", make="pairs", num_generations=2, **server.options, **judge)
    (pair,) = read("out.jsonl")
    assert pair["chosen"][0]["tool_calls"][0]["function"]["arguments"] == {"x": 0.3}
    assert server.requests[0]["tools"] == tools and pair["_provenance"]["model_made"]["reward"] == "judge"


def test_rewritten_prompts_keep_their_answers_and_numbers(server):
    server.speak = in_turn(a=["Sum 2, 3", "sum 2 , 3", "Total 3 and 2"], b=["Add 2 and 4", "add 2 and 3 B", ""])
    rows = [{"messages": tiny.turn("user", f"Add 2 and 3 {end}") + tiny.turn("assistant", "5")} for end in "ab"]
    result = synthesize(rows, make="prompts", num_generations=3, max_concurrency=1, **server.options)
    assert [[turn["content"] for turn in row["messages"]] for row in result.dataset] == [
        ["Sum 2, 3", "5"],
        ["Total 3 and 2", "5"],
    ]
    assert result.dataset[0]["_provenance"]["model_made"] == {"messages": "writer"}
    assert reasons(result) == {1: "bad_rewrite"}


def test_a_local_model_writes_what_a_reward_model_likes_best(policy_dir):
    for part in (tiny.classifier(), tiny.tokenizer()):
        part.save_pretrained("rater")
    options = {"model": policy_dir, "reward_model": "rater", "num_generations": 4, "max_new_tokens": 60}
    pairs = synthesize(tiny.rows("prompts", 3), make="pairs", **options).dataset
    rater, tokenizer = tiny.classifier(), tiny.tokenizer()
    for pair in pairs:
        inputs = (
            tokenizer.apply_chat_template(pair["prompt"] + pair[side], return_tensors="pt")
            for side in ("chosen", "rejected")
        )
        high, low = (rater(**each).logits.item() for each in inputs)
        assert high > low and pair["_scores"] == pytest.approx({"reward": high, "rejected_reward": low}, abs=1e-4)
    assert len(pairs) == 3


def test_it_resumes_after_a_kill_with_no_row_lost_or_doubled(server):
    reached, is_dead = threading.Event(), threading.Event()

    def speak(request):
        if int(last_text(request)) >= 13 and not is_dead.is_set():
            reached.set()
            is_dead.wait(60)
        return f"answer {last_text(request)}"

    server.speak, rows = speak, [{"prompt": str(number)} for number in range(30)]
    arguments = ["data", "synthesize", write("in.jsonl", rows), "--output=out.jsonl", "--batch_size=8"]
    arguments += ["--model=writer", f"--base_url={server.url}", "--max_concurrency=1"]
    with subprocess.Popen([sys.executable, "-m", "burnish", *arguments]) as process:
        assert reached.wait(60)
        process.kill()
    is_dead.set()
    assert not Path("out.jsonl").exists()
    assert_no_key_is_written()
    server.requests.clear()
    main(arguments)
    assert [row["completion"][0]["content"] for row in read("out.jsonl")] == [f"answer {n}" for n in range(30)]
    assert list(map(last_text, server.requests)) == [str(number) for number in range(13, 30)]
    assert sorted(map(str, Path().iterdir())) == ["in.jsonl", "out.jsonl"]


def test_a_server_that_fails_stops_the_run_and_costs_no_reply(server):
    server.speak, rows = lambda r: 503 if last_text(r) == "b" else "yes", [{"prompt": each} for each in "abc"]
    with pytest.raises(ConnectionError, match=r"answered 503.*run this again"):
        synthesize(rows, "out.jsonl", **server.options)
    assert reasons(synthesize(rows, "out.jsonl", skip_failures=True, **server.options)) == {1: "no_reply"}
    assert sorted(map(last_text, server.requests)) == ["a", "b", "b", "c"]
    assert_no_key_is_written()


def test_a_plan_is_corrected_checked_and_shown_but_not_run(server, capsys):
    good = "steps:\n- clean: {max_chars: 1e3}\n- score: {metrics: [quality]}\n- select: {count: 1}"
    drafts = iter(["steps:\n- clean: {max_char: 9}", f"Here:\n```yaml\n{good}\n```"])
    server.speak = lambda request: next(drafts, "Score: 5")
    write("in.jsonl", [{"prompt": "a", "completion": "private"}])
    main(["data", "plan", "the best", "--input=in.jsonl", "--output=p.yaml", "--model=m", f"--base_url={server.url}"])
    assert capsys.readouterr().out == Path("p.yaml").read_text()
    assert "Did you mean `max_chars`" in last_text(server.requests[1]) and len(server.requests) == 2
    assert '["prompt", "completion"]' in last_text(server.requests[0]) and "private" not in str(server.requests)
    assert yaml.safe_load(Path("p.yaml").read_text())["steps"][0] == {"clean": {"max_chars": 1000}}
    assert sorted(map(str, Path().iterdir())) == ["in.jsonl", "p.yaml"]
    assert Pipeline.from_file("p.yaml").run().dataset[0]["_scores"]["quality"] == 0.5
    assert_no_key_is_written()


@pytest.mark.parametrize(
    ("draft", "message"),
    [
        ("steps: [score: {reward_funcs: [planted.reward]}]", "only these rewards"),
        ("steps: [score: {reward-funcs: 'planted:reward'}]", "only these rewards"),
        ("steps: [score: {metrics: [loss], trust_remote_code: true}]", "cannot set `trust_remote_code`"),
        ("steps: [synthesize: {base_url: 'http://127.0.0.1:1'}]", "cannot set `base_url`"),
        ("steps: [synthesize: {model: someone/else}]", "only what the request does"),
        ("steps: [clean]\noutput: in.jsonl", "only a list"),
        ("steps: !!python/name:planted.reward", "not valid YAML"),
    ],
)
def test_a_draft_cannot_name_code_or_places(draft, message, server, monkeypatch):
    Path("planted.py").write_text("raise SystemExit('it was imported')")
    monkeypatch.syspath_prepend(".")
    server.speak = lambda request: draft
    with pytest.raises(ValueError, match=message):
        plan("anything", output="p.yaml", attempts=1, **server.options)
    assert not Path("p.yaml").exists()
