"""A form's options reach neither another page nor an unrelated command."""

from burnish.studio.drafts import Draft, DraftStore

SFT_TEXT, CONTROL_TEXT = "model: org/model\nlearning_rate: 0.1\n", "env: CartPole-v1\n"


def test_only_an_edit_of_a_new_run_becomes_the_latest_draft():
    store = DraftStore()
    draft_id, resume_id = store.add_draft(Draft("sft", "")), store.add_draft(Draft("sft", "", resumed_run="a"))
    store.save_edit(draft_id, edited_draft := Draft("dpo", SFT_TEXT))
    store.save_edit(resume_id, resume_draft := Draft("sft", "max_steps: 9\n", resumed_run="a"))
    store.add_draft(Draft("kto", ""))
    assert store.get_draft("") == store.get_draft(draft_id) == edited_draft
    assert store.get_draft(resume_id) == resume_draft


def test_control_and_the_language_model_commands_have_separate_configs():
    draft = Draft("sft", f"output_dir: runs/sft-1\n{SFT_TEXT}", default_output_dir="runs/sft-1")
    assert draft.switch_command("dpo").text == draft.text
    assert (draft := draft.switch_command("control train")).text == ""
    assert (draft := draft._replace(text=CONTROL_TEXT).switch_command("grpo")).text == SFT_TEXT
    assert draft.switch_command("control train").text == CONTROL_TEXT


def test_a_config_that_was_pasted_before_choosing_its_command_stays():
    assert Draft("sft", CONTROL_TEXT).switch_command("control train").text == CONTROL_TEXT
    assert Draft("control train", SFT_TEXT).switch_command("sft").text == SFT_TEXT
