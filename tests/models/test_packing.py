from hypothesis import given, settings
from hypothesis import strategies as st

from kleash.forward.packing import by_length, micro_batches, pack
from kleash.tokenization.sequences import PROMPT_CUT, REPLY_CUT, Example, truncate

sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8).map(tuple), min_size=1, max_size=12)
seeded = settings(derandomize=True, deadline=None)


@seeded
@given(sequences)
def test_a_pack_holds_every_sequence_and_each_prefix_once(sequences):
    packed = pack(sequences)
    for sequence, slots in zip(sequences, packed.slots, strict=True):
        assert tuple(packed.tokens[slots]) == sequence
        assert list(packed.positions[slots]) == list(range(len(sequence)))
    assert len(packed.tokens) == len({s[:end] for s in sequences for end in range(1, len(s) + 1)})


@seeded
@given(sequences, st.integers(1, 30))
def test_micro_batches_cover_everything_within_the_budget(sequences, budget):
    groups = list(micro_batches([[sequence] for sequence in sequences], budget))
    assert sorted(index for group in groups for index in group) == list(range(len(sequences)))
    assert all(
        len(group) == 1 or len(pack([sequences[i] for i in group]).tokens) <= budget for group in groups
    )


def test_rows_of_unlike_length_are_not_padded_together():
    assert list(by_length([100, 400, 95, 390])) == [[1, 3], [0, 2]]


def test_both_sides_of_a_pair_lose_the_same_start_of_the_prompt():
    prompt = tuple(range(10))
    (short, long), cuts = truncate([Example.of(prompt, (20,)), Example.of(prompt, (30, 31, 32))], 8)
    assert (short.tokens, long.tokens) == ((0, 6, 7, 8, 9, 20), (0, 6, 7, 8, 9, 30, 31, 32))
    assert (short.targets, long.targets, cuts) == ([20], [30, 31, 32], {PROMPT_CUT})


def test_a_long_reply_leaves_the_prompt_a_quarter_and_gets_no_false_ending():
    (example,), cuts = truncate([Example.of((1, 2, 3, 4), tuple(range(10, 30)))], 8)
    assert example.tokens == (1, 4, 10, 11, 12, 13, 14, 15)
    assert (example.targets, cuts) == ([10, 11, 12, 13, 14, 15], {PROMPT_CUT, REPLY_CUT})
