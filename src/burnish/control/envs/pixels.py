"""Atari and Super Mario, with the preprocessing that published results use."""

import importlib
from typing import Any

import gymnasium
from gymnasium import wrappers

from burnish.extras import require

_SKIP, _STACK, _SIZE = 4, 4, 84


def atari(name: str, **kwargs: Any) -> Any:
    require("ale_py", extra="games", feature=name)
    env = gymnasium.make(name, **{"frameskip": 1, "disable_env_checker": True, **kwargs})
    return wrappers.FrameStackObservation(wrappers.AtariPreprocessing(env, frame_skip=_SKIP, screen_size=_SIZE), _STACK)


def is_atari(env: Any) -> bool:
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, wrappers.AtariPreprocessing):
            return True
        env = env.env
    return False


def mario(name: str, **kwargs: Any) -> Any:
    require("gym_super_mario_bros", extra="games", feature=f"{name}, on Python 3.13 or later,")
    moves = importlib.import_module("gym_super_mario_bros.actions").SIMPLE_MOVEMENT
    env = importlib.import_module("nes_py.wrappers").JoypadSpace(gymnasium.make(name, **kwargs), moves)
    env = wrappers.ResizeObservation(wrappers.MaxAndSkipObservation(env, _SKIP), (_SIZE, _SIZE))
    return wrappers.FrameStackObservation(wrappers.GrayscaleObservation(env), _STACK)
