import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from burnish.generation.protocol import Request, Sampling
from burnish.generation.sampler import Draft
from burnish.generation.scheduler import Scheduler, in_chunks, plan_reads

tokens = st.lists(st.integers(0, 2), min_size=1, max_size=12)


@given(
    st.lists(st.tuples(tokens, tokens, st.integers(0, 3)), min_size=1, max_size=25),
    st.integers(23, 80),
    st.integers(1, 9),
)
def test_every_row_reads_exactly_its_own_prefixes(jobs, slots, chunk):
    """A slot stands for the whole text up to its token, as keys and values do."""
    scheduler, memory, answers, finished = Scheduler(slots, max_rows=6), {}, {}, []

    def step():
        for prefills in in_chunks(scheduler.admit(), chunk):
            assert sum(len(each.tokens) for each in prefills) <= chunk
            for new, branch, _ in prefills:
                before = len(branch.path) - branch.length
                text = memory[branch.path[before - 1]] if before else ()
                for token, slot in zip(new, branch.path[before:], strict=True):
                    memory[slot] = text = (*text, token)
        for row in scheduler.running:
            text = tuple(row.draft.tokens)
            memory[row.path[len(text) - 1]] = text
        for row in scheduler.running:
            text = tuple(row.draft.tokens)
            assert [memory[slot] for slot in row.path[: len(text)]] == [text[: end + 1] for end in range(len(text))]
            row.draft.append(answers[row.draft][row.draft.count], (0.0, 0.0))
        finished.extend(scheduler.retire())

    for prompt, answer, pause in jobs:
        draft = Draft(Request(np.array(prompt), len(answer), Sampling(stop_ids=(2,))), None)
        answers[draft] = answer
        scheduler.waiting.append(draft)
        for _ in range(pause):
            step()
    for _ in range(12 * len(jobs)):
        step()
    assert len(finished) == len(jobs)
    assert scheduler.cache.held == 0
    assert set(memory) <= set(range(1, slots + 1))


def test_a_shared_prefix_is_read_once_for_all_who_share_it():
    system, questions = np.arange(1, 301), (np.arange(400, 450), np.arange(500, 540))
    paths = [np.concatenate([system, questions[row % 2], 1000 + 10 * row + np.arange(5)]) for row in range(16)]
    paths.append(np.arange(2000, 2020))
    levels = plan_reads(paths)
    assert [sorted(level.lengths) for level in levels] == [[5] * 16 + [20], [300], [40, 50]]
    for row, path in enumerate(paths):
        read = np.zeros_like(path)
        for level in levels:
            for (run,) in np.argwhere((level.rows == row).any(1)):
                read[level.starts[run] :][: level.lengths[run]] += level.slots[run, : level.lengths[run]]
        assert read.tolist() == path.tolist()
