"""How often does a chat model prefer the reply that people did, by its answer and by its log-probabilities?

Each pair of LLMBar (Zeng et al. 2024) is asked in both orders, with kleash's own question. The pairs come in
a random order and each answer is kept, so a study that is stopped early has a fair sample.
"""

import argparse
import json
import random
from pathlib import Path

from kleash.scoring.chat_client import ChatClient
from kleash.scoring.judge_questions import question
from studies.running import Row, cached

# Enough for a verdict. A small model that rambles instead would take minutes on a CPU.
ANSWER_TOKENS = 8


def ask_both_orders(_: Path, client: ChatClient, pair: Row) -> list[Row]:
    """The first order has the reply that people preferred as A."""
    better, worse = pair[f"output_{pair['label']}"], pair[f"output_{3 - pair['label']}"]
    answers = (client.ask(question(pair["input"], *both)) for both in ((better, worse), (worse, better)))
    return [{"text": one.text, "is_cut_off": one.is_cut_off, "tokens": one.tokens} for one in answers]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("judge", metavar="llm:MODEL@URL")
    parser.add_argument("data", type=Path, help="a dataset.json of LLMBar")
    parser.add_argument("--pairs", type=int, help="how many to ask; by default all")
    parser.add_argument(
        "--out", type=Path, default=Path("runs", "chat-judge"), help="one folder for each model"
    )
    asked = parser.parse_args()
    pairs = json.loads(asked.data.read_bytes())
    random.Random(0).shuffle(pairs)
    pairs = pairs[: asked.pairs]
    client = ChatClient(asked.judge, "judge", timeout=600, logprobs=True)
    client.max_tokens = ANSWER_TOKENS
    asked.out.mkdir(parents=True, exist_ok=True)
    answers = [cached(ask_both_orders, asked.out / str(i), client, pair) for i, pair in enumerate(pairs)]


if __name__ == "__main__":
    main()
