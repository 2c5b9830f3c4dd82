"""Models whose layers differ in their config attributes, such as Gemma 4."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig

from burnish.data.sample import IGNORE, Sample
from burnish.models.limits import context_length, experts_per_token, length_independent_up_to
from burnish.models.memory import cache_bytes_per_token
from tests import tiny
from tests.models.families import build_gemma4_config
from tests.online import runs as online_runs
from tests.trainers import runs

LEARNING_RATE = 0.05
SHARED_KV = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
}


@pytest.fixture(scope="module", params=["text", "multimodal with shared keys and values"])
def gemma4(request, tmp_path_factory):
    """The directory of a tiny Gemma 4, and its class."""
    torch.manual_seed(0)
    if request.param == "text":
        model = AutoModelForCausalLM.from_config(build_gemma4_config())
    else:
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "position_embedding_size": 8}
        vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
        text = build_gemma4_config(**SHARED_KV)
        model = AutoModelForImageTextToText.from_config(
            AutoConfig.for_model("gemma4", text_config=text, vision_config=vision)
        )
    directory = tmp_path_factory.mktemp("gemma4")
    for part in (model, tiny.tokenizer()):
        part.save_pretrained(directory)
    return str(directory), type(model)


def assert_one_sgd_step(trainer, initial_model, loss):
    loss.backward()
    initial_weights = torch.cat([weight.detach().flatten() for weight in initial_model.parameters()])
    actual_gradient = (initial_weights - runs.weights(trainer)) / LEARNING_RATE
    assert tiny.relative_error(actual_gradient, tiny.take_gradient(initial_model)) < 1e-3


def test_sft_takes_the_gradient_of_the_models_own_loss(gemma4, tmp_path):
    directory, model_class = gemma4
    rows = [{"input_ids": sample.input_ids.tolist()} for sample in tiny.branching_samples()[:4]]
    trainer = runs.train("SFT", directory, rows, tmp_path, max_steps=1, learning_rate=LEARNING_RATE)

    model = model_class.from_pretrained(directory)
    sequences = [torch.tensor(row["input_ids"]) for row in rows]
    labels = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=IGNORE)
    loss = model(input_ids=labels.clamp(min=0), labels=labels).loss
    assert runs.logged(trainer) == pytest.approx([loss.item()], rel=1e-5)
    assert_one_sgd_step(trainer, model, loss)


def test_grpo_takes_the_policy_gradient(gemma4, tmp_path):
    directory, model_class = gemma4
    options = {"max_steps": 1, "learning_rate": LEARNING_RATE, "scale_rewards": "none", "max_completion_length": 6}
    trainer = online_runs.build("GRPO", directory, tmp_path, **options)
    batches = online_runs.record_episodes(trainer)
    trainer.train()

    model, (episodes,) = model_class.from_pretrained(directory), batches
    rewards = torch.tensor(online_runs.share_low([episode.completion_ids for episode in episodes])).view(-1, 4)
    advantages = (rewards - rewards.mean(1, keepdim=True)).flatten().float()
    logps = []
    for episode in episodes:
        ids = np.append(episode.prompt_ids, episode.completion_ids)
        logps.append(tiny.plain_logps(model, Sample(ids, ids))[-len(episode.completion_ids) :])
    loss = -advantages @ torch.stack([row.sum() for row in logps]) / sum(map(len, logps))
    assert_one_sgd_step(trainer, model, loss)


def test_the_cache_estimate_adds_up_each_layers_heads():
    model = AutoModelForCausalLM.from_config(build_gemma4_config(global_head_dim=32))
    assert cache_bytes_per_token(model) == 2 * 4 * (2 * 8 + 1 * 32)


@pytest.mark.skipif(not hasattr(PreTrainedConfig, "per_layer_config"), reason="needs per-layer configs")
def test_limits_hold_for_every_layer():
    dynamic_rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    second_layer = {"max_position_embeddings": 40, "rope_parameters": dynamic_rope, "num_experts_per_tok": 0}
    config = AutoConfig.for_model("mixtral", num_hidden_layers=2, max_position_embeddings=100)
    config.per_layer_config = {1: second_layer}
    assert (context_length(config), length_independent_up_to(config), experts_per_token(config)) == (80, 40, 2)
    config.per_layer_config = {1: {"num_experts_per_tok": 3}}
    with pytest.raises(ValueError, match=r"got \[2, 3\].*router_aux_loss_coef=0"):
        experts_per_token(config)
