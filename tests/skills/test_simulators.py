import json
import shutil
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from burnish.cli import main
from burnish.skills import (
    Controller,
    CoordinatedSet,
    Population,
    Scenario,
    Simulator,
    SimulatorError,
    Skill,
    SkillError,
)
from burnish.skills.options import TOKEN_VARIABLE, ServerOptions
from burnish.skills.simulators.manager import Batch
from burnish.skills.simulators.plant import Blueprint
from tests.skills.tools import rollouts
from tests.skills.toys import Clock, Doors, Frail, Line, Mortals, agent

grpc = pytest.importorskip("grpc")

from burnish.skills.simulators import wire  # noqa: E402
from burnish.skills.simulators.server import Server  # noqa: E402

ROOT = Path(__file__).parents[2]
STILL = Controller("still", lambda s: 0)


@contextmanager
def serving(env, **options):
    with closing(Server(Blueprint(env), ServerOptions(port=0, **options))) as server:
        yield server.address


@contextmanager
def server_process(*arguments):
    command = [sys.executable, "-m", "burnish", "sim", "serve", "--port=0", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT) as process:
        try:
            yield process, process.stdout.readline().split()[-1]
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("env", "root"),
    [
        (Line, Controller("p", lambda s: s.target - s.x)),
        (Doors, Controller("best", lambda s: s.best if s.action_mask[s.best] else None)),
        (Mortals, CoordinatedSet("t", dict.fromkeys(Mortals.possible_agents, Controller("c", lambda s: s.step % 3)))),
    ],
)
def test_a_remote_simulator_gives_what_a_local_one_does(env, root):
    options = {"sensors": getattr(env, "sensors", ()), "scenarios": Scenario("s", target=(0, 1))}
    with serving(env) as address:
        remote, local = (agent(each, root, **options).evaluate(episodes=3) for each in (address, env))
    assert remote == local


def test_killing_a_remote_simulator_costs_only_its_episode(tmp_path):
    (fuse := tmp_path / "fuse").touch()
    arguments = "tests.skills.toys:Frail", "--env_kwargs", json.dumps({"fuse": str(fuse)})
    with server_process(*arguments) as (process, doomed), serving(Clock) as healthy, rollouts() as seen:
        lines = []

        def arm(name, metrics):
            lines.append(metrics)
            if len(lines) == 1:
                fuse.write_text("die")

        options = {"num_envs": 2, "n_steps": 6, "steps": 40, "logging_steps": 1, "gamma": 0.5}
        agent([doomed, healthy], Skill("s"), tmp_path, sensors=Clock.sensors, **options).train(callbacks=[arm])
        assert process.wait(5) == -9
    assert [line.get("ended/simulator lost", 0) for line in lines[:4]] == [0, 1, 0, 0]
    assert {line["mean_return"] for line in lines} == {15}
    live, times = seen[1].live[:-1, :, 0].T, seen[1].observations["observation"][:-1, :, 0, 0].T
    (lost,) = np.flatnonzero(~live[:, 2])
    assert times[1 - lost][live[1 - lost]].tolist() == [0, 1, 2, 3, 4]
    # Its two whole steps are learned from, and bootstrap from the last observation. Then it is in a new episode.
    assert live[lost].tolist() == [True, True, False, False, True, True]
    assert times[lost][[0, 1, 2, 4, 5]].tolist() == [0, 1, 2, 0, 1]
    assert seen[1].discounts[:2, lost, 0].tolist() == [0.5, 0.5]


def test_a_batch_goes_on_with_fewer_simulators_when_there_is_no_room():
    with serving(Clock, max_simulators=2) as address:
        assert agent(address, STILL).evaluate(episodes=6)["default"]["ended"] == {"ended by simulator": 6}


@pytest.mark.parametrize("where", ["subprocess", "remote", "ray"])
def test_a_simulator_that_dies_or_hangs_is_replaced_and_one_that_raises_is_reported(where, tmp_path, caplog):
    if where == "ray":
        pytest.importorskip("ray")
    fuse = tmp_path / "fuse"
    with ExitStack() as stack:
        if where == "remote":
            simulator = Simulator(stack.enter_context(serving(partial(Frail, fuse))), timeout=0.5)
        else:
            simulator = Simulator(Frail, fuse=fuse, where=where, timeout=1)
        stack.enter_context(simulator)
        for fate in {"subprocess": ["die", "hang"], "remote": ["hang"], "ray": ["die"]}[where]:
            fuse.write_text(fate)
            caplog.clear()
            found = agent(simulator, STILL).evaluate(episodes=2, num_envs=1)["default"]
            assert found["ended"] == {"ended by simulator": 2} and found["mean_return"] == 15
            assert caplog.text.count("A simulator was lost") == 1
        fuse.write_text("raise")
        with pytest.raises(SkillError, match=r"(?s)Controller `still`: its simulator failed.*the solver diverged"):
            agent(simulator, STILL).evaluate(num_envs=1)


def test_simulators_are_pooled_within_a_block_and_closed_after_it():
    made, closed = [], []

    class Counted(Clock):
        def __init__(self):
            super().__init__()
            made.append(self)

        def close(self):
            closed.append(self)

    with Simulator(Counted) as simulator:
        for _ in range(2):
            agent(simulator, STILL).evaluate(episodes=3)
        assert (len(made), len(closed)) == (3, 0)
    assert set(closed) == set(made)


def test_it_is_an_error_when_no_simulator_can_be_kept():
    with serving(Clock) as gone:
        pass
    with pytest.raises(SimulatorError, match=r"UNAVAILABLE.*start_timeout"):
        agent(Simulator(gone, start_timeout=0.4), STILL).validate()

    class Stuck(Clock):
        def step(self, action):
            __import__("time").sleep(0.3)

    with serving(Stuck) as address, pytest.raises(SkillError, match="more than `max_losses` in a row"):
        agent(Simulator(address, timeout=0.1, max_losses=1), STILL).evaluate(episodes=1)


def test_simulators_must_agree_on_their_spaces():
    with serving(Clock) as first, serving(Line) as second, pytest.raises(SimulatorError, match="has the spaces"):
        agent([first, second], STILL).evaluate()


def test_pettingzoos_own_environments_run_in_either_api():
    spread = pytest.importorskip("mpe2.simple_spread.simple_spread")
    root = CoordinatedSet("t", dict.fromkeys(["agent_0", "agent_1"], Controller("c", lambda s: s.step % 5)))
    simulators = (Simulator(each, N=2, max_cycles=3) for each in ("simple_spread", spread.env))
    parallel, by_turns = (agent(each, root).evaluate(episodes=1) for each in simulators)
    assert parallel == by_turns and parallel["default"]["mean_length"] == 3
    agent(Simulator("simple_spread", max_cycles=2), Population("all")).validate()


def test_a_token_is_needed_beyond_loopback_and_is_then_checked(monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    assert ServerOptions().host == "127.0.0.1"
    with pytest.raises(SystemExit, match=f"set `{TOKEN_VARIABLE}`"):
        main(["sim", "serve", "CartPole-v1", "--host", "0.0.0.0"])
    monkeypatch.setenv(TOKEN_VARIABLE, "right")
    with serving(Clock) as address:
        agent(address, STILL).validate()
        for wrong in ("wrong", ""):
            monkeypatch.setenv(TOKEN_VARIABLE, wrong)
            with pytest.raises(SimulatorError, match="UNAUTHENTICATED"):
                agent(address, STILL).validate()


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_tls_serves_only_those_who_trust_its_certificate(tmp_path):
    key, certificate = str(tmp_path / "key.pem"), str(tmp_path / "certificate.pem")
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=sim"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), *names], check=True, capture_output=True)
    with serving(Clock, certificate=certificate, private_key=key) as address:
        assert Simulator(address, root_certificate=certificate).interface == Simulator(Clock).interface
        with pytest.raises(SimulatorError, match="UNAVAILABLE"):
            agent(Simulator(address, start_timeout=0.4), STILL).validate()


def test_messages_have_a_size_limit_and_a_port_has_one_server():
    with serving(Clock, max_message_mb=1) as address:
        with Batch(Simulator(address), 1) as batch, pytest.raises(SimulatorError, match="RESOURCE_EXHAUSTED"):
            batch.reset(batch.available([0]), [(0, {"large": np.zeros(2**20 + 1, np.uint8)})])
        with pytest.raises(SystemExit, match="port may be in use"):
            main(["sim", "serve", "CartPole-v1", "--port", address.rpartition(":")[2]])


def test_the_command_checks_a_simulator(capsys):
    with serving(Mortals) as address:
        main(["sim", "check", address])
    found = json.loads(capsys.readouterr().out)
    assert found["episodes"] == 25 and list(found["spaces"]) == ["short", "long"]
    with pytest.raises(SystemExit, match="is no address"):
        main(["sim", "check", "http://127.0.0.1:1"])


values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63 - 1)
    | st.floats()
    | st.text()
    | arrays.arrays(
        st.sampled_from(["?", "i1", ">u2", "i8", "f2", ">f4", "f8"]),
        arrays.array_shapes(min_dims=0, min_side=0, max_side=2),
    ),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3),
    max_leaves=5,
)


@given(values)
def test_values_cross_the_wire_unchanged(value):
    wire.pack(value, (request := wire.Request()).step)
    np.testing.assert_equal(wire.unpack(wire.Request.FromString(request.SerializeToString()).step), value)


def test_objects_do_not_cross_the_wire():
    with pytest.raises(ValueError, match="cannot be sent"):
        wire.pack(np.array([object()]), wire.Request().step)
    with pytest.raises(ValueError, match="cannot be of the type"):
        wire.unpack(wire.Request(step={"array": {"dtype": "object", "shape": [1], "data": bytes(8)}}).step)


def test_the_protocol_is_what_protoc_reads_and_what_the_manual_shows(tmp_path):
    assert wire.protocol() in (ROOT / "docs" / "simulators.md").read_text(encoding="utf-8")
    pytest.importorskip("grpc_tools")
    folder, output = Path(wire.__file__).parent, tmp_path / "set"
    protoc = [sys.executable, "-m", "grpc_tools.protoc"]  # apart, as it clashes with the libprotobuf of conda's torch
    subprocess.run([*protoc, f"-I{folder}", f"--descriptor_set_out={output}", "simulator.proto"], check=True)
    assert wire.COMPILED.FromString(output.read_bytes()) == wire.COMPILED, "compile it to simulator.binpb"
    (compiled,) = wire.COMPILED.file
    assert (f"{compiled.package}.{compiled.service[0].name}", compiled.service[0].method[0].name) == (
        wire.SERVICE,
        wire.METHOD,
    )
