from pathlib import Path


def many_a(completions, trainer_state):
    if trainer_state.global_step == 3 and Path("stop").exists():
        raise KeyboardInterrupt
    return [text.count("a") - text.count("b") for text in completions]


def early_letters(completions):
    return [sum(map(text.count, "ac")) - text.count("f") for text in completions]
