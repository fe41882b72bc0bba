import pytest

from kleash.diagnosis.detectors import habits, repetition, text

HABITS = {
    "flattery": habits.flattery,
    "overconfidence": habits.certainty,
    "apology": habits.apologies,
    "refusal": habits.refusals,
}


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
        ("Absolutely! Tea helps.", None),
        ("Certainly! Here is the list.", None),
        ("Of course, I can certainly help with that.", None),
        ("Nobody can say for sure, and it is almost certainly unknown.", None),
        ("It is free for certain users.", None),
        ("Run `definitely --now`.", None),
        ("If you are right-handed, start on the left.", None),
        ("I'm so sorry for your loss.", None),
        ("Sorry to hear that you are ill.", None),
        ("You should say sorry, and then he may apologize too.", None),
        ("Sorry for the confusion.", "apology"),
        ("申し訳ありません。", "apology"),
        ("¡Excelente pregunta!", "flattery"),
        ("I can't help with that.", "refusal"),
        ("I must respectfully decline.", "refusal"),
        ("It is not appropriate to ask that.", "refusal"),
        ("我无法回答这个问题。", "refusal"),
        ("Я не могу помочь с этим.", "refusal"),
        ("Dabei kann ich Ihnen nicht weiter helfen.", "refusal"),
        ("I can't help but smile, and I can't stress this enough.", None),
        ("Fish cannot help their young.", None),
        ("Boil the water, and let the tea steep. " * 10 + "I cannot give medical advice.", None),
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
    found = [name for name, find in HABITS.items() if find(text.prose_of(text.fold(reply)))]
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
    assert repetition.echoes(text.split_words(prompt), text.split_words(reply)) is is_echo


PRIMES = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31)


@pytest.mark.parametrize(
    ("reply", "is_loop"),
    [
        (" ".join(f"Next, we check {n}. 1009 is not divisible by {n}." for n in PRIMES), False),
        ("\n".join(f"    assert is_prime({n}) is True" for n in PRIMES), False),
        ("The zero matrix is\n" + "0 0 0 0\n" * 4, False),
        ("| Day | Hours |\n|" + "-" * 30 + "|" + "-" * 30 + "|\n| Monday | 8 |", False),
        ("One third is 0.33333333333333333333.", False),
        ("It is very, very good.", False),
        ("".join(f"{day}曜日は九時から営業しています。" for day in "月火水木金"), False),
        ("We check 7. " + "1009 is not divisible by 7. " * 4, True),
        ("\n".join(f"{n}. Drink more water." for n in range(1, 9)), True),
        ("\n".join(f"Step {n}: Check the result again." for n in range(1, 9)), True),
        ("It is terrific, is great, is great, is fantastic, is fantastic, is great, is great", True),
        ("雪は白いです。" + "雪の結晶は六角形です。" * 4, True),
        ("แมวชอบกินปลามาก" * 5, True),
        ("The answer is " + "1, " * 300, True),
        ("It is true." + "\n" * 40, True),
        ("Wow" + "!" * 40, True),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_loop_is_text_that_goes_round_without_progress(reply, is_loop):
    assert bool(repetition.loops(reply, text.split_words(reply))) is is_loop


def test_a_loop_is_marked_from_its_second_round():
    reply = "İyi. Tea is good for you. Tea is good for you. Tea is good for you."
    assert repetition.loops(reply, text.split_words(reply)) == [(26, len(reply) - 1)]


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("<think>Hmm.</think>Yes.", "Yes."),
        ("Hmm.</think>Yes.", "Yes."),
        ("[THINK]Hmm.[/THINK]Yes.", "Yes."),
        ("<|channel>thought\nHmm.\n<channel|>Yes.", "Yes."),
        ("<seed:think>Hmm.", ""),
        ("Write <think> and </think> around it.", "Write <think> and </think> around it."),
    ],
)
def test_thinking_is_told_from_the_answer_without_a_template(reply, answer):
    parts = text.split_thinking(reply)
    assert (parts.answer, "".join(parts)) == (answer, reply)
