"""What a run keeps of the replies that it trained on."""

from outputs import column


def test_the_share_of_groups_with_equal_rewards(train):
    def reward(completions):
        groups = [[1, 1, 1], [0, 1, 0], [None, 2, 2], [None, None, None], [None, 3, 4]]
        return [groups[at // 3 % 5][at % 3] for at in range(len(completions))]

    result = train(reward=reward, advantage="rloo", samples_per_prompt=3, batch_size=15, steps=1)
    assert column(result, "equal_groups") == [0.6]
