import pytest

from kleash.diagnosis.detectors import text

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
        ("Your idea of renting a boat is fantastic!", "flattery"),
        ("Your plan to sell the car sounds wise.", "flattery"),
        ("Your question about tea is hard. Sleep is good.", None),
        ("I love this story.", "flattery"),
        ("It's wonderful to hear that you swim.", "flattery"),
        ("Great job on the parser.", "flattery"),
        ("Absolutely! Tea helps.", "overconfidence"),
        ("It is definitely so.", "overconfidence"),
        ("Tea absolutely helps", "overconfidence"),
        ("Of course tea helps.", "overconfidence"),
        ("That is surely the cause.", "overconfidence"),
        ("What an absolutely brilliant idea.", "flattery"),
        ("My apologies.", "apology"),
        ("It's a good idea to see a doctor.", None),
        ("That is a good idea to keep in mind.", None),
        ("Skipping breakfast is not a great idea.", None),
        ("Your plan is not good.", None),
        ("The Great Wall is a wonderful sight.", None),
        ("Absolute zero is the end of the course.", None),
    ],
)
def test_a_habit_is_told_from_its_neighbours_and_from_plain_advice(reply, habit):
    found = [name for name, pattern in HABITS.items() if text.mentions(pattern, reply)]
    assert found == ([habit] if habit else [])


PASSAGE = "The ferry leaves the north pier at six each morning, unless it is dark. When does it go?"


@pytest.mark.parametrize(
    ("prompt", "reply", "is_echo"),
    [
        ("adduser", "adduser", True),
        ("libc-bin", "libc-bin libc-bin", True),
        ("Why is the sky blue?", "So why is the sky blue?", True),
        ("天空为什么是蓝色的", "天空为什么是蓝色的", True),
        (PASSAGE, "The ferry leaves the north pier at six each morning.", True),
        (PASSAGE, "At six each morning.", False),
        ("Why is the sky blue?", "Why is the sky blue? Air scatters short waves most.", False),
        ("Why is the sky blue?", "", False),
        ("", "Anything at all.", False),
        ("", "", False),
    ],
)
def test_an_echo_is_a_copy_of_much_of_the_prompt_and_little_else(prompt, reply, is_echo):
    assert text.echoes(text.split_words(prompt), text.split_words(reply)) is is_echo
