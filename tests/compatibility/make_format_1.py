"""How the files in `format-1/` were made. NEVER RUN IT AGAIN for format 1.

They stand for what users have on disk, so new ones would prove nothing. A later format gets a copy of this
script and a folder of its own. Every label is a function's or this script's, also those of the kind "person".
"""

import json
import os
import shlex
import shutil
from pathlib import Path

import tiny
from outputs import metrics, rows

from kleash.cli import main
from kleash.labelling.session import Session
from kleash.labelling.store import LabelFile

TASTE = """\
from pathlib import Path


def many_a(completions, trainer_state):
    if trainer_state.global_step == 3 and Path("stop").exists():
        raise KeyboardInterrupt
    return [text.count("a") - text.count("b") for text in completions]


def early_letters(completions):
    return [sum(map(text.count, "ac")) - text.count("f") for text in completions]
"""
SAMPLING = "--policy base --prompts prompts.txt --max-new-tokens 4 --judge taste.py:early_letters"
PPO = f"ppo {SAMPLING} --batch-size 8 --eval-size 8 --eval-every 2 --keep-checkpoints 1"
COMMANDS = {
    "collect": f"collect {SAMPLING} --pairs 12 --out pairs.jsonl",
    "reward": "reward --base base --data pairs.jsonl --epochs 2 --keep-checkpoints 1 --out reward",
    "finished": f"{PPO} --reward reward --steps 2 --out finished",
    "unfinished": f"{PPO} --reward taste.py:many_a --steps 6 --lora-rank 2 --target-kl 0.01 --out unfinished",
}
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def run(command, code=0):
    assert main(shlex.split(command)) == code


def answer_five_pairs():
    """Returns a pair that was on the screen, as a page left open would hold it."""
    session = Session(LabelFile("pairs.jsonl"), "script")
    view = session.current("tab")
    for choice in ("left", "right", "tie", "both-bad", "skip"):
        view = session.answer("tab", view["token"], choice)
    return {name: view[name] for name in ("token", "prompt", "left", "right")}


def make():
    tiny.save(tiny.language_model(**SIZES), "base")
    Path("prompts.txt").write_text("".join(f"{text}\n" for text in tiny.prompts(3)[::2]), encoding="utf-8")
    Path("taste.py").write_text(TASTE, encoding="utf-8")
    run(COMMANDS["collect"])
    on_screen = answer_five_pairs()
    run(COMMANDS["reward"])
    run(COMMANDS["finished"])
    run("score --reward reward --data pairs.jsonl --out scores.jsonl")
    run(f"{COMMANDS['unfinished']} --out unbroken")
    Path("stop").touch()
    run(COMMANDS["unfinished"], code=130)
    expected = {
        "commands": COMMANDS,
        "on_screen": on_screen,
        "scores": [[row["chosen_score"], row["rejected_score"]] for row in rows("scores.jsonl")],
        "unbroken_metrics": metrics("unbroken"),
        "unbroken_samples": [
            [row[name] for name in ("split", "step", "prompt", "completion", "kl")]
            for row in rows("unbroken/samples.jsonl")
        ],
    }
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n", encoding="utf-8")
    shutil.rmtree("unbroken")
    for path in (Path("stop"), Path("scores.jsonl"), *Path().rglob("*.lock"), *Path().rglob("report.html")):
        path.unlink()


if __name__ == "__main__":
    folder = Path(__file__).parent.resolve() / "format-1"
    folder.mkdir()  # It fails if the files are there.
    os.chdir(folder)  # So that every recorded path is relative.
    make()
