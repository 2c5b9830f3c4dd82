"""The options of environments and agents. Importing this is quick, so that help is too."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, ClassVar, get_args

from burnish.data.settings import check_known
from burnish.declare import check, check_choice, option


def _check_number(name: str, value: Any, low: float, high: float, kind: type) -> None:
    wanted = f"{'a whole' if kind is Integral else 'a'} number from {low:g}{f' to {high:g}' * (high < math.inf)}"
    check(isinstance(value, kind) and low <= value <= high, f"`{name}` is {value!r}, but must be {wanted}.")  # type: ignore[operator]


def check_counts(least: int = 1, /, **counts: object) -> None:
    for name, value in counts.items():
        _check_number(name, value, least, math.inf, Integral)


def _within(options: Any, low: float, high: float, *names: str, kind: type = Real) -> None:
    optional = {each.name for each in fields(options) if type(None) in get_args(each.type)}
    for name in names:
        if (value := getattr(options, name)) is not None or name not in optional:
            _check_number(name, value, low, high, kind)


def _counts(options: Any, *names: str, least: int = 1) -> None:
    _within(options, least, math.inf, *names, kind=Integral)


def taken(options: type, given: dict[str, Any]) -> dict[str, Any]:
    """Removes from `given` those that the class declares."""
    return {each.name: given.pop(each.name) for each in fields(options) if each.name in given}


def _check_choices(options: Any) -> None:
    for each in fields(options):
        value = getattr(options, each.name)
        if "choices" in each.metadata:
            for item in value if isinstance(value, list) else [value]:
                check_choice(each.name, item, each.metadata["choices"])


@dataclass
class EnvOptions:
    num_envs: int = option(16, "Copies of the environment that are stepped together.")
    vector: str = option(
        "auto",
        "How the copies run. `auto` takes the environment's native vector form if it has one, or else `sync`.",
        choices=("auto", "native", "sync", "subprocess"),
    )
    wrappers: list[Any] = option([], "Functions from an environment to a wrapped one, or `module:function`.")
    statistics: list[str] = option([], "Keys of `info` whose values at an episode's last step are logged.")
    env_kwargs: dict[str, Any] | None = option(None, 'Arguments of the environment, as in {"g": 9.81}.')

    def __post_init__(self) -> None:
        _check_choices(self)
        _counts(self, "num_envs")
        for name in ("wrappers", "statistics"):
            check(isinstance(getattr(self, name), list | tuple), f"`{name}` must be a list.")


@dataclass
class AgentOptions:
    # Defaults that differ: for PettingZoo's environments, with `memory`, and for pictures. The later ones prevail.
    in_teams: ClassVar[dict[str, Any]] = {}
    with_memory: ClassVar[dict[str, Any]] = {"learning_rate": 1e-3}
    on_pixels: ClassVar[dict[str, Any]] = {}

    seed: int = option(0, "Seeds the weights, the exploration and the environments.")
    output_dir: str | None = option(None, "Where the metrics, the learning curve and the checkpoint go.")
    device: str = option("auto", "`cpu` or `cuda:N`. `auto` takes the freest GPU for a large network, else the CPU.")
    logging_steps: int = option(2048, "Steps between lines of metrics, and between calls of the callbacks.")
    save_steps: int = option(100_000, "Steps between checkpoints. One is also saved at the end.")
    eval_steps: int | None = option(None, "Steps between evaluations. The best agent is kept in `output_dir/best`.")
    eval_episodes: int = option(16, "Episodes in each of those evaluations.")
    stop_at_return: float | None = option(None, "Stop once an evaluation's mean return reaches this.")
    report_to: list[str] = option([], "Where else metrics go.", choices=("tensorboard", "wandb"))
    disable_tqdm: bool = option(False, "Show no progress bar.")

    encoder: str = option(
        "auto",
        "`auto` reads pictures with a CNN, tables with attention, and the rest as a vector. `mlp` flattens all.",
        choices=("auto", "mlp"),
    )
    hidden_sizes: list[int] = option([64, 64], "The widths of the hidden layers after the encoder.")
    activation: str = option("tanh", "Their activation.", choices=("tanh", "relu"))
    memory: str = option("none", "A recurrent layer after the hidden ones.", choices=("none", "gru", "lstm"))
    sequence_length: int = option(16, "With `memory`, the steps through which gradients flow.")
    normalize_observations: bool = option(True, "Standardise numeric observations by their running moments.")
    share_policy: bool = option(True, "Agents with equal spaces share one network, and are told their index.")

    gamma: float = option(0.995, "The discount for each step.")
    learning_rate: float = option(3e-3, "Adam's learning rate.")
    lr_schedule: str = option("constant", "`linear` falls to 0 at the last step.", choices=("constant", "linear"))
    adam_epsilon: float = option(1e-5, "Adam's epsilon.")
    max_grad_norm: float = option(0.5, "Clip the gradient to this norm, unless it is 0.")
    batch_size: int = option(256, "Environment steps in each gradient step.")

    def __post_init__(self) -> None:
        self.output_dir = None if self.output_dir is None else str(self.output_dir)
        self.device, self.hidden_sizes = str(self.device), list(self.hidden_sizes)
        self.report_to = [self.report_to] if isinstance(self.report_to, str) else list(self.report_to)
        _check_choices(self)
        _counts(self, "seed", least=0)
        _counts(self, "logging_steps", "save_steps", "eval_steps", "eval_episodes", "sequence_length", "batch_size")
        _within(self, 0, 1, "gamma")
        _within(self, 0, math.inf, "learning_rate", "adam_epsilon", "max_grad_norm")
        widths = self.hidden_sizes and all(isinstance(size, Integral) and size > 0 for size in self.hidden_sizes)
        check(bool(widths), f"`hidden_sizes` is {self.hidden_sizes}, but must hold one or more widths.")
        check(self.stop_at_return is None or bool(self.eval_steps), "`stop_at_return` needs `eval_steps`.")
        check(bool(self.output_dir) or not self.report_to, "`report_to` needs an `output_dir`.")

    @classmethod
    def of(cls, given: Mapping[str, Any], teams: bool, pixels: bool) -> Any:
        for name in given:
            check_known(f"{cls.__name__.removesuffix('Options')} option", name, [each.name for each in fields(cls)])
        cases = (teams, cls.in_teams), (given.get("memory", "none") != "none", cls.with_memory), (pixels, cls.on_pixels)
        return cls(**{name: value for applies, own in cases if applies for name, value in own.items()} | dict(given))


_PIXEL_NETWORK = {"hidden_sizes": [256], "activation": "relu", "gamma": 0.99}


@dataclass
class ClippedOptions(AgentOptions):
    """What PPO, MAPPO and MAT have in common."""

    in_teams: ClassVar[dict[str, Any]] = {"gamma": 0.95, "gae_lambda": 0.8, "learning_rate": 2e-3}
    on_pixels: ClassVar[dict[str, Any]] = _PIXEL_NETWORK | {
        "learning_rate": 5e-4,
        "n_steps": 64,
        "n_epochs": 4,
        "gae_lambda": 0.95,
    }

    n_steps: int = option(48, "Steps of each environment between updates.")
    n_epochs: int = option(8, "Passes over those steps.")
    gae_lambda: float = option(0.94, "The lambda of generalised advantage estimation.")
    clip_range: float = option(0.2, "How far from 1 the importance ratio is clipped.")
    dual_clip: float | None = option(None, "A ratio above this gets no gradient, even if its advantage is negative.")
    clip_range_vf: float | None = option(None, "How far from its old value a normalised value is clipped.")
    ent_coef: float = option(0.01, "The weight of the entropy bonus.")
    vf_coef: float = option(0.5, "The weight of the values' mean squared error.")
    target_kl: float | None = option(0.03, "End an update once the policy has moved this far. `inf` never does.")
    value_norm: str = option(
        "popart",
        "The critic learns standardised returns. With `popart`, its values stay put when the standard moves.",
        choices=("none", "running", "popart"),
    )
    joint_ratio: bool = option(False, "Clip the ratio of a team's joint action, on its mean advantage (JRPO).")

    def __post_init__(self) -> None:
        super().__post_init__()
        _counts(self, "n_steps", "n_epochs")
        _within(self, 0, 1, "gae_lambda")
        _within(self, 0, math.inf, "clip_range", "clip_range_vf", "ent_coef", "vf_coef", "target_kl")
        _within(self, 1 + self.clip_range, math.inf, "dual_clip")
        whole = self.memory == "none" or self.n_steps % self.sequence_length == 0
        check(whole, f"With `memory`, `n_steps` must be a multiple of `sequence_length`, {self.sequence_length}.")


@dataclass
class PPOOptions(ClippedOptions):
    on_pixels: ClassVar[dict[str, Any]] = ClippedOptions.on_pixels | {"shared_critic": True}

    shared_critic: bool = option(False, "The critic is one more output of the policy's network.")


@dataclass
class MAPPOOptions(ClippedOptions):
    pass


@dataclass
class MATOptions(ClippedOptions):
    in_teams: ClassVar[dict[str, Any]] = ClippedOptions.in_teams | {"learning_rate": 5e-4, "target_kl": 0.1}

    num_blocks: int = option(1, "Attention blocks in the encoder, and in the decoder.")
    num_heads: int = option(1, "Attention heads. The width is the last of `hidden_sizes`.")

    def __post_init__(self) -> None:
        super().__post_init__()
        _counts(self, "num_blocks", "num_heads")
        check(self.hidden_sizes[-1] % self.num_heads == 0, "`num_heads` must divide the last of `hidden_sizes`.")
        check(self.share_policy, "MAT is one network for a whole team, so `share_policy` cannot be false.")


@dataclass
class DQNOptions(AgentOptions):
    on_pixels: ClassVar[dict[str, Any]] = _PIXEL_NETWORK | {
        "learning_rate": 2.5e-4,
        "batch_size": 32,
        "target_update_interval": 1000,
        "huber_delta": 1.0,
        "n_step": 3,
        "double": True,
    }

    hidden_sizes: list[int] = option([128, 128], "The widths of the hidden layers after the encoder.")
    activation: str = option("relu", "Their activation.", choices=("tanh", "relu"))
    normalize_observations: bool = option(False, "Standardise numeric observations by their running moments.")
    gamma: float = option(0.99, "The discount for each step.")
    learning_rate: float = option(2e-3, "Adam's learning rate.")
    max_grad_norm: float = option(10.0, "Clip the gradient to this norm, unless it is 0.")
    batch_size: int = option(128, "Environment steps in each gradient step.")

    buffer_size: int = option(100_000, "Steps that are kept for replay.")
    learning_starts: int = option(1000, "Steps of random play before the first update.")
    train_freq: int = option(8, "Steps of each environment between updates.")
    gradient_steps: int | None = option(None, "Gradient steps in an update. By default, one for every eight steps.")
    target_update_interval: int = option(128, "Steps between updates of the target network.")
    tau: float = option(1.0, "How far each of those moves it towards the online network.")
    exploration_fraction: float = option(0.1, "The share of training over which epsilon falls from 1.")
    exploration_final_eps: float = option(0.05, "The chance of a random action after that.")
    huber_delta: float = option(100.0, "The error at which the loss turns from quadratic to linear.")
    double: bool = option(False, "The online network picks the next action, and the target network values it.")
    dueling: bool = option(True, "Learn a state's value apart from its actions' advantages.")
    n_step: int = option(8, "Rewards that are summed before bootstrapping.")
    prioritized: bool = option(False, "Replay steps with large errors more often.")
    priority_alpha: float = option(0.6, "The power of the error to which a step's chance is proportional.")
    priority_beta: float = option(0.4, "The first power of the importance weights. It rises to 1.")

    def __post_init__(self) -> None:
        super().__post_init__()
        _counts(self, "buffer_size", "train_freq", "gradient_steps", "target_update_interval", "n_step")
        _counts(self, "learning_starts", least=0)
        _within(self, 0, math.inf, "huber_delta")
        check(self.huber_delta > 0, "`huber_delta` must be above 0, or no error would have a gradient.")
        _within(self, 0, 1, "tau", "exploration_fraction", "exploration_final_eps", "priority_alpha", "priority_beta")


ALGORITHM_OPTIONS: dict[str, type[AgentOptions]] = {
    "ppo": PPOOptions,
    "mappo": MAPPOOptions,
    "mat": MATOptions,
    "dqn": DQNOptions,
}
