"""The options of training and of simulators."""

import math
from dataclasses import dataclass

from burnish.control.options import ALGORITHM_OPTIONS, check_counts
from burnish.declare import check, check_choice, option

TOKEN_VARIABLE = "BURNISH_SIM_TOKEN"
_PLACES = ("here", "subprocess", "ray")


@dataclass
class LessonOptions:
    """Besides those of the algorithm."""

    steps: int = option(100_000, "Simulator steps to train for.")
    algorithm: str = option("ppo", "`mappo` and `mat` are for teams.", choices=tuple(ALGORITHM_OPTIONS))
    num_envs: int = option(16, "Simulators that are stepped together.")

    def __post_init__(self) -> None:
        check_counts(steps=self.steps, num_envs=self.num_envs)
        check_choice("algorithm", self.algorithm, ALGORITHM_OPTIONS)


@dataclass
class SimulatorOptions:
    where: str = option("here", "Where each copy runs, unless it is remote.", choices=_PLACES)
    timeout: float = option(60.0, "Seconds for a reset or a step, after which a simulator counts as hung.")
    start_timeout: float = option(60.0, "Seconds for a simulator to start, and to wait when none can be reached.")
    max_losses: int = option(
        10, "Simulators that may be lost in a row, in one place of a batch, before it is an error."
    )
    ray_address: str | None = option(None, "A Ray cluster to join, or `auto`. By default, one is started on loopback.")
    root_certificate: str | None = option(None, "A PEM file that `grpcs://` trusts, in place of the public roots.")
    max_message_mb: int = option(16, "Largest message from a remote simulator.")

    def __post_init__(self) -> None:
        check_choice("where", self.where, _PLACES)
        check_counts(max_losses=self.max_losses, max_message_mb=self.max_message_mb)
        check(all(0 < each < math.inf for each in (self.timeout, self.start_timeout)), "A timeout must be above 0.")


@dataclass
class ServerOptions:
    host: str = option("127.0.0.1", f"Address to serve on. Any but loopback needs a token in `{TOKEN_VARIABLE}`.")
    port: int = option(50051, "Port to serve on. 0 picks a free one.")
    max_simulators: int = option(256, "Most copies that run at once. More are refused.")
    max_message_mb: int = option(16, "Largest request.")
    certificate: str | None = option(None, "A PEM file with the server's certificate chain, for TLS.")
    private_key: str | None = option(None, "A PEM file with its key.")

    def __post_init__(self) -> None:
        check_counts(max_simulators=self.max_simulators, max_message_mb=self.max_message_mb)
        check(0 <= self.port < 2**16, f"`port` is {self.port}, but must be from 0 to 65535.")
        check(bool(self.certificate) == bool(self.private_key), "`certificate` and `private_key` go together.")
