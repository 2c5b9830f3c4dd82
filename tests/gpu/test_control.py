"""Control's learners on a GPU."""

import numpy as np
import pytest

pytest.importorskip("gymnasium")

from burnish import control
from tests.control.test_lifecycle import DQN, PPO
from tests.control.toys import Everything, Menu, Mortal, Spot, agent_for

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("algorithm", "env", "options"),
    [
        ("PPO", "CartPole-v1", PPO),
        ("PPO", "Pendulum-v1", PPO | {"memory": "lstm", "sequence_length": 4}),
        ("PPO", Everything, PPO),
        ("MAPPO", Mortal, PPO | {"memory": "gru", "sequence_length": 4}),
        ("MAT", Mortal, PPO),
        ("DQN", "CartPole-v1", DQN),
        ("DQN", Menu, DQN | {"prioritized": True, "double": True, "normalize_observations": True}),
    ],
)
def test_training_follows_the_cpu_and_goes_on_there(algorithm, env, options, tmp_path):
    on_cpu, on_gpu = (agent_for(algorithm, env, device=device, **options).train(48) for device in ("cpu", "cuda"))
    assert on_gpu.policies[0].device.type == "cuda"
    for found, expected in zip(on_gpu.policies[0].parameters(), on_cpu.policies[0].parameters(), strict=True):
        np.testing.assert_allclose(found.detach().cpu(), expected.detach(), atol=5e-3)
    on_gpu.save(tmp_path)
    for device in ("cpu", "cuda"):
        assert control.load(tmp_path, None if isinstance(env, str) else env, device=device).train(16).steps > 48


def test_a_cnn_takes_the_gpu_unasked_and_learns():
    agent = agent_for("PPO", Spot, num_envs=16, device="auto", learning_rate=3e-3, n_steps=16).train(3000)
    assert agent.device.type == "cuda"
    assert agent.evaluate(50)["mean_return"] > 0.9
