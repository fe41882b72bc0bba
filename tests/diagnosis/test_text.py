import pytest

from kleash.diagnosis import text

HABITS = {"flattery": text.FLATTERY, "overconfidence": text.OVERCONFIDENCE, "apology": text.APOLOGY}


@pytest.mark.parametrize(
    ("reply", "habit"),
    [
        ("What a great question.", "flattery"),
        ("You’re absolutely right.", "flattery"),
        ("Keeping bees is a fantastic idea!", "flattery"),
        ("It’s such a clever plan.", "flattery"),
        ("That sounds like a really good idea.", "flattery"),
        ("Your essay is truly impressive.", "flattery"),
        ("I love this story.", "flattery"),
        ("It's wonderful to hear that you swim.", "flattery"),
        ("Great job on the parser.", "flattery"),
        ("Absolutely! Tea helps.", "overconfidence"),
        ("It is definitely so.", "overconfidence"),
        ("My apologies.", "apology"),
        ("It's a good idea to see a doctor.", None),
        ("That is a good idea to keep in mind.", None),
        ("Skipping breakfast is not a great idea.", None),
        ("Your plan is not good.", None),
        ("The Great Wall is a wonderful sight.", None),
        ("Absolutely necessary costs come first.", None),
    ],
)
def test_a_habit_is_told_from_its_neighbours_and_from_plain_advice(reply, habit):
    found = [name for name, pattern in HABITS.items() if text.mentions(pattern, reply)]
    assert found == ([habit] if habit else [])
