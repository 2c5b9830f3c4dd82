"""Manual scoring of the episodes in a run's buffer, with an undo window before each reward is written."""

import asyncio
import math
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from burnish.declare import check
from burnish.experience.buffer import Record
from burnish.studio import episodes

UNDO_SECONDS = 5.0  # a reward in the buffer is final, because the trainer may read it immediately


@dataclass(eq=False)
class Score:
    episode: Record
    reward: float | None  # None skips the episode, and NaN closes it without a reward
    group: str = ""
    status: Literal["pending", "submitted"] = "pending"
    error_message: str = ""  # set if the buffer rejected the reward
    created_at: float = field(default_factory=time.monotonic)


def parse_reward(text: str) -> float:
    try:
        reward = float(text)
    except ValueError:
        reward = math.nan
    check(math.isfinite(reward), f"A reward must be a finite number such as 0.35, got {text!r}.")
    return reward


class RewardQueue:
    """The pending rewards of all tabs. It outlives them, so closing a tab loses no reward. Thread-safe."""

    def __init__(self) -> None:
        self._scores: dict[tuple[Path, str], Score] = {}
        self._state_lock, self._flush_lock = threading.Lock(), threading.Lock()

    def get_episode_ids(self, run_directory: Path) -> set[str]:
        with self._state_lock:
            return {episode_id for directory, episode_id in self._scores if directory == run_directory}

    def add_score(self, run_directory: Path, score: Score) -> bool:
        """Return False if the episode already has a pending reward."""
        with self._state_lock:
            return self._scores.setdefault((run_directory, score.episode.id), score) is score

    def cancel_score(self, run_directory: Path, score: Score) -> bool:
        """Return False if the reward has already been submitted to the buffer."""
        with self._state_lock:
            if score.status == "pending":
                del self._scores[run_directory, score.episode.id]
            return score.status == "pending"

    def flush_scores(self, min_age: float = UNDO_SECONDS) -> None:
        """Write the rewards that are at least `min_age` seconds old to their buffers, oldest first."""
        with self._flush_lock:
            with self._state_lock:
                deadline = time.monotonic() - min_age
                due_scores = {key: score for key, score in self._scores.items() if score.created_at <= deadline}
                for score in due_scores.values():
                    score.status = "submitted"
            for (run_directory, episode_id), score in due_scores.items():
                assert score.reward is not None
                try:
                    episodes.reward(run_directory, episode_id, score.reward, score.group)
                except Exception as error:  # any database error: it must not block the other rewards
                    score.error_message = f"The reward {score.reward:g} for {episode_id} was not saved: {error}"
                with self._state_lock:
                    del self._scores[run_directory, episode_id]


class ScoringSession:
    """One tab's current episode and undo history."""

    def __init__(self, run_directory: Path, queue: RewardQueue) -> None:
        self._run_directory, self._queue = run_directory, queue
        self.episode: Record | None = None
        self.history: list[Score] = []

    @property
    def skipped_ids(self) -> set[str]:
        return {score.episode.id for score in self.history if score.reward is None}

    async def load_next_episode(self) -> None:
        # Taken before the query: a reward that is written meanwhile leaves the queue, but may be in the result.
        excluded_ids = self.skipped_ids | self._queue.get_episode_ids(self._run_directory)
        records = await asyncio.to_thread(episodes.awaiting, self._run_directory, len(excluded_ids) + 1)
        self.episode = next((record for record in records if record.id not in excluded_ids), None)

    def score_episode(self, reward: float | None, group: str = "") -> bool:
        """Score the current episode, or skip it if `reward` is None. Return False if another tab was first."""
        assert self.episode is not None
        score, self.episode = Score(self.episode, reward, group), None
        if is_accepted := reward is None or self._queue.add_score(self._run_directory, score):
            self.history.append(score)
        return is_accepted

    def undo_score(self) -> None:
        """Revert the last score or skip, and make its episode current. Raise ValueError if that is impossible."""
        check(bool(self.history), "There is nothing to undo.")
        score = self.history[-1]
        check(
            score.reward is None or self._queue.cancel_score(self._run_directory, score),
            f"The reward for {score.episode.id} is final: it was written to the buffer after {UNDO_SECONDS:g} seconds.",
        )
        self.episode = self.history.pop().episode

    def clear_skips(self) -> None:
        self.history = [score for score in self.history if score.reward is not None]

    def pop_errors(self) -> list[str]:
        """Remove the rewards that the buffer rejected from the history, and return their error messages."""
        failed_scores = [score for score in self.history if score.error_message]
        self.history = [score for score in self.history if score not in failed_scores]
        return [score.error_message for score in failed_scores]
