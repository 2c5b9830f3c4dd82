"""The algorithms by name, and loading an agent of any of them."""

from pathlib import Path
from typing import Any

from burnish.control import storage
from burnish.control.agent import Agent
from burnish.control.algorithms.actor_critic import SeparateCritic, SharedCritic
from burnish.control.algorithms.dqn import Greedy, QLearner
from burnish.control.algorithms.mat import Transformer
from burnish.control.algorithms.ppo import ClippedLearner
from burnish.control.envs.batch import Envs
from burnish.control.policy import Policy
from burnish.control.spaces import Team
from burnish.declare import check
from burnish.runs.settings import check_settings

# The saved weights, random state and replay buffer depend on these, so a resumed run cannot apply a change.
_FIXED_OPTIONS = (
    *("seed", "encoder", "hidden_sizes", "activation", "memory", "normalize_observations", "share_policy"),
    *("value_norm", "shared_critic", "num_blocks", "num_heads", "dueling", "buffer_size", "prioritized"),
)


class PPO(Agent):
    """Proximal policy optimisation. With several agents, each critic sees only what its agent does."""

    algorithm, learner_type = "ppo", ClippedLearner

    def build_policy(self, team: Team, module: Any) -> Policy:
        return (SharedCritic if self.options.shared_critic else SeparateCritic)(team, self.options, module)


class MAPPO(Agent):
    """PPO with a central critic, which sees the whole environment."""

    algorithm, learner_type = "mappo", ClippedLearner

    def build_policy(self, team: Team, module: Any) -> Policy:
        has_state = team.state_space is not None or not team.agents
        check(has_state, "Where agents see pictures, MAPPO needs the environment's `state_space` and `state()`.")
        return SeparateCritic(team, self.options, module, central=bool(team.agents))


class MAT(Agent):
    """The Multi-Agent Transformer. A team acts as one, so it needs all its members' observations to play."""

    algorithm, learner_type = "mat", ClippedLearner

    def build_policy(self, team: Team, module: Any) -> Policy:
        return Transformer(team, self.options, module)


class DQN(Agent):
    """Deep Q-learning, for Discrete actions. Several agents learn independently."""

    algorithm, learner_type = "dqn", QLearner

    def build_policy(self, team: Team, module: Any) -> Policy:
        return Greedy(team, self.options, module)


ALGORITHMS: dict[str, type[Agent]] = {each.algorithm: each for each in (PPO, MAPPO, MAT, DQN)}


def load(
    folder: str | Path,
    env: Any = None,
    *,
    resume: bool = False,
    module: Any = None,
    trust_code: bool = False,
    replay: bool = True,
    **options: Any,
) -> Agent:
    """The agent that was saved in `folder`, with `options` changed.

    With `resume`, it is the same run, and goes on writing to the folder. An environment with a registered id is made
    again when needed. For any other, pass `env`, or `trust_code` to import what the folder names. Without `replay`,
    DQN's buffer is not read.

    Raises:
        ValueError: There is no saved agent, or `resume` is set and an option differs that the run cannot change.
    """
    folder = Path(folder)
    record = storage.read_record(folder)
    wanted = "the `module` that it was trained with" if record["has_module"] else "no `module`"
    check(record["has_module"] == (module is not None), f"The agent in {folder} takes {wanted}.")
    place: dict[str, Any] = {"output_dir": folder} if resume else {"output_dir": None, "report_to": []}
    if resume:
        check_settings(record["options"], {name: options[name] for name in _FIXED_OPTIONS if name in options}, folder)
    envs = Envs.from_json(record["envs"], env, trust_code, resume)
    agent = ALGORITHMS[record["algorithm"]](
        envs, module=module, **record["options"] | {"device": "auto"} | place | options
    )
    try:
        agent.restore(record, storage.read_arrays(folder, replay))
    except (KeyError, RuntimeError) as error:
        raise ValueError(f"The weights in {folder} do not fit the network that these options give: {error}") from error
    if resume:
        agent.run = record["run"]
    return agent
