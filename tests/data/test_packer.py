import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from burnish.data.packer import Budget, Packer, PaddedMeter, TreeMeter
from burnish.data.tree import PrefixTree

# Few distinct tokens, so that prefixes are often shared. Their bytes differ in both halves.
sequence_lists = st.lists(st.lists(st.sampled_from([1, 256, 70_000]), max_size=12), max_size=14).map(
    lambda lists: [np.array(each, dtype=np.int64) for each in lists]
)


def prefixes(sequences):
    return {tuple(sequence[:end]) for sequence in sequences for end in range(1, len(sequence) + 1)}


@given(sequence_lists)
def test_a_tree_has_one_node_for_each_distinct_prefix(sequences):
    tree = PrefixTree.build(sequences)
    assert len(tree) == len(prefixes(sequences))
    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert tree.tokens[path].tolist() == sequence.tolist()
        assert tree.positions[path].tolist() == list(range(len(sequence)))
    own_nodes = [node for branch in tree.branches for node in branch.path[-branch.length :]]
    assert own_nodes == list(range(len(tree)))


@given(
    sequence_lists,
    st.integers(1, 4),
    st.lists(st.integers(1, 40), min_size=3, max_size=3).map(sorted),
    st.sampled_from([TreeMeter, PaddedMeter]),
    st.sampled_from([math.inf, 6]),
)
def test_a_plan_keeps_its_promises(sequences, group_size, limits, meter, alone_above):
    groups = [range(len(sequences))[start : start + group_size] for start in range(0, len(sequences), group_size)]
    budget = Budget(*limits)
    packs = Packer(budget, meter, alone_above).plan(sequences, groups)

    members = sorted(member for pack in packs for member in pack.members)
    assert members == [index for index, sequence in enumerate(sequences) if len(sequence)]
    for pack in packs:
        held = [sequences[member] for member in pack.members]
        longest = max(map(len, held))
        assert pack.size == (len(prefixes(held)) if meter is TreeMeter else len(held) * longest)
        assert len(held) == 1 or (pack.size <= budget.limit and longest <= alone_above)
    for group in groups:
        holders = [pack for pack in packs if set(pack.members) & set(group)]
        assert all(pack.previewed for pack in holders[1:])


def rows_after(prefix, rows=8, length=100):
    return [np.concatenate([np.zeros(prefix, np.int64), np.full(length, row + 1)]) for row in range(rows)]


def sizes(budget, sequences, groups=None):
    return [pack.size for pack in Packer(budget).plan(sequences, groups or [[row] for row in range(len(sequences))])]


def test_packs_are_even():
    assert sizes(Budget(700, 4000, 4000), rows_after(0)) == [400, 400]


def test_a_long_prefix_is_not_repeated_just_to_meet_the_target():
    assert sizes(Budget(400, 4000, 4000), rows_after(600)) == [1400]


def test_checkpointing_is_chosen_only_when_it_is_cheaper_than_repeating_the_prefix():
    assert sizes(Budget(1000, 1000, 8000), rows_after(900)) == [1700]
    assert sizes(Budget(500, 500, 8000), rows_after(50)) == [450, 450]


def test_a_group_that_fits_is_never_split():
    packs = Packer(Budget(100, 300, 300)).plan(rows_after(0), [(row, row + 4) for row in range(4)])
    assert [pack.members for pack in packs] == [[0, 4], [1, 5], [2, 6], [3, 7]]
