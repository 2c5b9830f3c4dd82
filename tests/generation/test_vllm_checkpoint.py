"""vLLM builds the model that is in training: its revision, its config overrides, and its language model alone."""

import json
import shlex

import pytest
from huggingface_hub import constants
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from burnish.generation.protocol import Sampling
from burnish.models.loading import load_model
from tests import tiny
from tests.generation import vllm_mocks, vllm_source
from tests.generation.vllm_checks import assert_current, complete, nudge
from tests.generation.vllm_mocks import connect
from tests.generation.vllm_server import call, serving

PLAIN = Sampling()
ROPE = {"rope_type": "default", "rope_theta": 5.0}
REPOSITORY = "burnish-tests/tiny"


@pytest.fixture(scope="module", autouse=True)
def vllm():
    with vllm_source.imported() as module:
        module.LLM = vllm_mocks.LLM
        yield module


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """An offline Hub repository. The branch `v2` and the subfolder `narrow` have other shapes than `main`."""
    repository = tmp_path / f"models--{REPOSITORY.replace('/', '--')}"
    (repository / "refs").mkdir(parents=True)
    for branch, commit, overrides in (("main", "a" * 40, {}), ("v2", "b" * 40, {"intermediate_size": 24})):
        (repository / "refs" / branch).write_text(commit)
        tiny.save(repository / "snapshots" / commit, **overrides)
    tiny.save(repository / "snapshots" / ("b" * 40) / "narrow", intermediate_size=8)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def assert_follows_training(generator, model):
    nudge(model)
    assert_current(model, complete(generator))


@pytest.mark.parametrize("options", [{"revision": "v2"}, {"revision": "v2", "subfolder": "narrow"}])
def test_a_colocated_engine_loads_the_revision_of_the_model(options, hub_cache):
    model = load_model(REPOSITORY, **options)
    assert_follows_training(connect(model, PLAIN), model)


def test_a_server_on_another_revision_is_rejected(hub_cache):
    model = load_model(REPOSITORY, revision="v2")
    with serving(REPOSITORY) as server, pytest.raises(ValueError, match=r'"intermediate_size": 24.*--revision'):
        call(server, model, PLAIN)
    with serving(REPOSITORY, revision="v2") as server:
        assert_follows_training(call(server, model, PLAIN), model)


def test_config_overrides_reach_both_modes(model_dir):
    overrides = {"rope_parameters": ROPE, "rms_norm_eps": 0.1}
    model = AutoModelForCausalLM.from_pretrained(model_dir, use_cache=False, pad_token_id=3, **overrides)
    generator = connect(model, PLAIN)
    assert generator._llm.arguments["hf_overrides"] == overrides
    assert_follows_training(generator, model)

    with serving(model_dir) as server, pytest.raises(ValueError, match="--hf-overrides") as caught:
        call(server, model, PLAIN)
    _, suggested = shlex.split(str(caught.value).split("`")[1])
    with serving(model_dir, hf_overrides=json.loads(suggested)) as server:
        assert_follows_training(call(server, model, PLAIN), model)
        with pytest.raises(ValueError, match="differs from the model's in: rms_norm_eps, rope_parameters"):
            call(server, AutoModelForCausalLM.from_pretrained(model_dir), PLAIN)


@pytest.mark.parametrize("architecture", [AutoModelForCausalLM, AutoModelForImageTextToText])
def test_a_multimodal_checkpoint_without_a_processor_generates_text(architecture, tmp_path):
    text = tiny.model("qwen3_5_text", layer_types=["full_attention"] * 2, head_dim=32).config.to_dict()
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    config = AutoConfig.from_pretrained(tmp_path)
    config.text_config.rms_norm_eps = 0.1
    model = architecture.from_pretrained(tmp_path, config=config)
    generator = connect(model, PLAIN)
    assert generator._llm.arguments["hf_overrides"] == {"text_config": {"rms_norm_eps": 0.1}}
    assert_follows_training(generator, model)
