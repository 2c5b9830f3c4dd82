"""Curated rows in the trainers, and a pipeline as a stage."""

import json
from pathlib import Path

import pytest

from burnish.cli import main
from burnish.cli.arguments import DataArguments
from burnish.cli.sources import load_splits
from burnish.curate import Pipeline, query
from tests import tiny
from tests.cluster.runs import metrics, run
from tests.curate.helpers import read, write
from tests.online.runs import share_low
from tests.trainers.runs import logged, train

ONLINE = {"trainer": {"reward_funcs": share_low}}
GROUPS = ONLINE | {"num_generations": 2, "max_completion_length": 4}


@pytest.mark.parametrize(
    ("method", "kind", "suffix", "options"),
    [
        ("SFT", "messages", "jsonl", {"packing": True}),
        ("SFT", "tokenised", "csv", {}),
        ("DPO", "chat_pairs", "parquet", {}),
        ("KTO", "chat_pairs", "jsonl", {}),
        ("BCO", "labelled", "csv", {}),
        ("ORPO", "pairs", "json", {}),
        ("CPO", "implicit_pairs", "jsonl", {}),
        ("Reward", "chat_pairs", "jsonl", {}),
        ("PRM", "steps", "csv", {}),
        ("GRPO", "chat_prompts", "jsonl", GROUPS),
        ("RLOO", "prompts", "parquet", GROUPS),
        ("PPO", "prompts", "jsonl", ONLINE | {"response_length": 4, "num_ppo_epochs": 1}),
        ("OnlineDPO", "prompts", "jsonl", ONLINE | {"max_new_tokens": 4}),
        ("Distillation", "chat_prompts", "jsonl", {"max_completion_length": 4}),
        ("GKD", "messages", "jsonl", {"max_new_tokens": 4}),
    ],
)
def test_curated_rows_train_in_every_trainer(method, kind, suffix, options, model_dir):
    rows = tiny.rows(kind, 4)
    result = Pipeline(rows, ["clean", "score"], output=f"rows.{suffix}").run()
    loaded, _ = load_splits(DataArguments(str(result.output)), evaluates=False)
    if method in ("Distillation", "GKD"):
        options = options | {"trainer": {"teacher_model": tiny.model(seed=1)}}
    (norm,) = logged(train(method, model_dir, loaded, "out", max_steps=1, **options), "grad_norm")
    assert norm > 0
    if method in ("SFT", "DPO"):
        assert logged(train(method, model_dir, rows, "out", max_steps=1, **options), "grad_norm") == [norm]


def test_a_pipeline_file_and_data_show(model_dir, capsys):
    write("in.jsonl", [{"q": "the cat", "a": "sat"}, {"q": "the cat", "a": "sat"}])
    steps = "steps:\n  - convert:\n      to: messages\n      columns: {prompt: q, completion: a}\n  - clean\n"
    Path("p.yaml").write_text(f"\ufeffinput: in.jsonl\noutput: out.jsonl\n{steps}", "utf-8", newline="\r\n")
    main(["data", "run", "p.yaml", "--output", "out.csv"])
    main(["data", "show", "out.csv", "--model", model_dir, "--assistant_only_loss"])
    assert "⟦sat<|end|>" in capsys.readouterr().out
    (aside,) = read("out.csv.dropped.jsonl")
    assert aside["row"]["_provenance"]["steps"] == [
        "convert(to='messages', columns={'prompt': 'q', 'completion': 'a'})"
    ]
    Path("p.yaml").write_text(steps + "  - select: {cout: 3}\n")
    with pytest.raises(SystemExit, match=r"p\.yaml: Step 3: There is no option `cout`\. Did you mean `count`"):
        main(["data", "run", "p.yaml"])


def test_a_pipeline_is_a_stage_of_a_run(policy_dir, tmp_path):
    pytest.importorskip("sqlalchemy")
    rows = tiny.rows("chat_completion", 6)
    Path("hard.yaml").write_text("steps: [score: {metrics: loss}, select: {count: 4, weights: {difficulty: 1}}]")
    stages = [
        {"method": "data", "name": "clean", "steps": ["clean"]},
        {"method": "sft", "name": "sft"},
        {"method": "data", "name": "hard", "pipeline": "hard.yaml"},
        {"name": "rl", "priority_sampling": True},
    ]
    options = {"rows": [*rows, rows[0], {"prompt": 7}], "max_steps": 1}
    for wrong, message in (
        ({"steps": ["sort"]}, "no step `sort`"),
        ({"method": "grpo", "workflow": "x"}, "no workflow"),
    ):
        with pytest.raises(SystemExit, match=message):
            run(policy_dir, tmp_path, stages=[*stages, {"method": "data"} | wrong], **options)
    assert not Path("out").exists()

    output = run(policy_dir, tmp_path, stages=stages, **options)
    assert metrics(output, "data/written") == [6, 4] and len(metrics(output, "reward", "rl")) == 1
    hardest = read(output / "hard" / "data.jsonl")[0]
    assert hardest["_provenance"]["model_made"]["loss"] == str(output / "sft")
    assert [step.partition("(")[0] for step in hardest["_provenance"]["steps"]] == ["clean", "score", "select"]
    found = query(output / "buffer.sqlite", "SELECT MAX(value) AS most FROM burnish_scores WHERE name = 'loss'")
    assert found == [{"most": hardest["_scores"]["loss"]}]
    (journal,) = (output / "rl").glob("priorities-*")
    assert read(journal)[0]["rows"] == 4

    # As if it had been killed between writing that data and noting so.
    state = json.loads((output / "run.json").read_text())
    (output / "run.json").write_text(json.dumps(state | {"finished": ["clean", "sft", "rl"]}))
    run(policy_dir, tmp_path, "--resume_from_checkpoint=true", stages=stages, **options)
    assert read(output / "hard" / "data.jsonl")[0] == hardest
