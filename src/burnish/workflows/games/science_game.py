"""ScienceWorld's simulator."""

import os

from scienceworld import ScienceWorldEnv

# Many small machines run side by side, and one that is killed cannot remove its statistics file.
_JAVA_OPTIONS = "-XX:+UseSerialGC -XX:TieredStopAtLevel=1 -XX:-UsePerfData"
_META_COMMAND = "reset"


class ScienceGame:
    def __init__(self) -> None:
        os.environ.setdefault("JAVA_TOOL_OPTIONS", _JAVA_OPTIONS)
        self._game = ScienceWorldEnv()
        # The wrapper's own `step` also lists every valid action, which takes far longer than the step.
        self._simulator, self._score = self._game.server, 0.0

    def reset(self, task: str, variation: int, simplifications: str) -> str:
        if variation >= (count := self._game.get_max_variations(task)):
            raise ValueError(f"`variation` is {variation}, but those of {task} go from 0 to {count - 1}.")
        self._game.load(task, variation, simplifications)
        self._score = 0.0
        room = self._simulator.step("look around")
        forms = ", ".join(each for each in self._game.get_possible_actions() if not each.startswith(_META_COMMAND))
        return f"{self._game.get_task_description()}\n\nActions: {forms}\n\n{room}"

    def step(self, action: str) -> tuple[str, float, bool]:
        if _META_COMMAND in action.lower().split():
            return "No known action matches that input.", 0.0, False
        observation, score = self._simulator.step(action), self._simulator.getScore()
        # A failed task scores -1, which takes back what it had earned.
        earlier, self._score = self._score, max(score, 0.0)
        return observation, self._score - earlier, score < 0 or self._simulator.getCompleted()
