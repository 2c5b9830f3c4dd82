"""Rewards are held for the undo window, and then written exactly once."""

import asyncio
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from burnish.experience.buffer import Record
from burnish.studio import episodes
from burnish.studio.scoring_session import RewardQueue, ScoringSession, parse_reward

EPISODE_IDS = ["e0", "e1", "e2", "e3"]


def mock_buffer(monkeypatch):
    """Return the written rewards by episode id. The browser tests use a real buffer."""
    rewards = {}

    def write_reward(_directory, episode_id, reward, _group):
        if episode_id in rewards:
            raise ValueError("it has a reward")
        rewards[episode_id] = reward

    def list_awaiting(_directory, limit):
        return [Record(episode_id, b"", 0, None, {}) for episode_id in EPISODE_IDS if episode_id not in rewards][:limit]

    monkeypatch.setattr(episodes, "reward", write_reward)
    monkeypatch.setattr(episodes, "awaiting", list_awaiting)
    return rewards


@given(st.lists(st.sampled_from([0.35, -1.0, None, "undo", "flush"]), max_size=10))
def test_the_buffer_gets_exactly_the_rewards_that_were_not_undone(actions):
    async def apply_actions(session, queue, written_rewards):
        history, final_rewards = [], {}
        for action in actions:
            if session.episode is None:
                await session.load_next_episode()
            if action == "flush":
                queue.flush_scores(min_age=0)
                final_rewards = {episode_id: reward for episode_id, reward in history if reward is not None}
            elif action == "undo" and (not history or history[-1][0] in final_rewards):
                with pytest.raises(ValueError, match="is final" if history else "nothing to undo"):
                    session.undo_score()
            elif action == "undo":
                session.undo_score()
                assert session.episode.id == history.pop()[0]
            elif len(history) < len(EPISODE_IDS):
                assert session.episode.id == EPISODE_IDS[len(history)]
                history.append((session.episode.id, action))
                assert session.score_episode(action)
            queue.flush_scores(min_age=60)
            assert written_rewards == final_rewards

    with pytest.MonkeyPatch.context() as monkeypatch:
        queue = RewardQueue()
        asyncio.run(apply_actions(ScoringSession(Path("run"), queue), queue, mock_buffer(monkeypatch)))


def test_the_first_of_two_tabs_keeps_its_reward_and_a_rejected_reward_is_reported(monkeypatch):
    written_rewards, queue = mock_buffer(monkeypatch), RewardQueue()
    sessions = [ScoringSession(Path("run"), queue) for _ in range(3)]
    for session in sessions:
        asyncio.run(session.load_next_episode())
    assert sessions[0].score_episode(1.0) and not sessions[1].score_episode(0.0)
    asyncio.run(sessions[1].load_next_episode())
    queue.flush_scores(min_age=0)
    assert sessions[2].score_episode(0.5) and sessions[1].score_episode(0.25)
    queue.flush_scores(min_age=0)
    assert written_rewards == {"e0": 1.0, "e1": 0.25}
    assert sessions[2].pop_errors() == ["The reward 0.5 for e0 was not saved: it has a reward"]
    assert sessions[2].history == sessions[1].pop_errors() == []


@pytest.mark.parametrize("text", ["0,35", "inf", "nan", "1e999", "3 5"])
def test_a_typed_reward_must_be_a_finite_number(text):
    with pytest.raises(ValueError, match="finite number"):
        parse_reward(text)
