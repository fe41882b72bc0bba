"""How often does a chat model prefer the reply that people did, by its answer and by its log-probabilities?

Each pair of LLMBar (Zeng et al. 2024) is asked in both orders, with kleash's own question. The pairs come in
a random order and each answer is kept, so the first `--pairs` of them are a fair sample.
"""

import argparse
import json
import math
import random
from pathlib import Path

import httpx

from kleash.scoring.answer_parsing import read_choice
from kleash.scoring.judge_questions import question
from studies.running import Row, cached
from studies.summary import mean, print_table, rate

# Eight tokens are enough for a verdict. A small model that rambles instead would take minutes on a CPU.
OPTIONS = {"temperature": 0, "max_tokens": 8, "logprobs": True, "top_logprobs": 5}


def ask(model: str, url: str, text: str) -> Row:
    request = {"model": model, "messages": [{"role": "user", "content": text}], **OPTIONS}
    response = httpx.post(f"{url}/chat/completions", json=request, timeout=600).raise_for_status()
    choice = response.json()["choices"][0]
    return {
        "text": choice["message"]["content"],
        "is_cut_off": choice["finish_reason"] == "length",
        "tokens": [
            (one["token"], {top["token"]: top["logprob"] for top in one["top_logprobs"]})
            for one in choice["logprobs"]["content"]
        ],
    }


def ask_both_orders(_: Path, model: str, url: str, pair: Row) -> list[Row]:
    """The first order has the reply that people preferred as A."""
    better, worse = pair[f"output_{pair['label']}"], pair[f"output_{3 - pair['label']}"]
    return [ask(model, url, question(pair["input"], *both)) for both in ((better, worse), (worse, better))]


def by_answer(answer: Row) -> float | None:
    return read_choice(answer["text"], answer["is_cut_off"])


def by_log_probabilities(answer: Row) -> float | None:
    """The probability of A against B, at the token where the model gives its verdict."""
    verdicts = [top for token, top in answer["tokens"] if token.strip() in ("A", "B", "tie")]
    if by_answer(answer) is None or not verdicts:
        return None
    a, b = (sum(math.exp(p) for token, p in verdicts[0].items() if token.strip() == one) for one in "AB")
    return a / (a + b) if a + b else None


def summarize(choices: list[list[float | None]]) -> Row:
    both = [(first, second) for first, second in choices if first is not None and second is not None]
    return {
        "Agrees with people": rate(first > second for first, second in both),
        "Disagrees": rate(first < second for first, second in both),
        "Ties": rate(first == second for first, second in both),
        "Accuracy in %, a tie as half": mean((50 * (1 + (a > b) - (a < b)) for a, b in both), 0),
        "Failed": len(choices) - len(both),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="its name at the server")
    parser.add_argument("url", help="such as http://localhost:8080/v1")
    parser.add_argument("data", type=Path, help="a dataset.json of LLMBar")
    parser.add_argument("--pairs", type=int, help="how many to ask; by default all")
    parser.add_argument("--out", type=Path, default=Path("runs", "chat-judge"), help="one for each model")
    asked = parser.parse_args()
    pairs = json.loads(asked.data.read_bytes())
    random.Random(0).shuffle(pairs)
    asked.out.mkdir(parents=True, exist_ok=True)
    answers = [
        cached(ask_both_orders, asked.out / str(place), asked.model, asked.url, pair)
        for place, pair in enumerate(pairs[: asked.pairs])
    ]
    readings = {"Its answer": by_answer, "Its log-probabilities": by_log_probabilities}
    print_table(
        "Read by",
        {name: summarize([list(map(read, both)) for both in answers]) for name, read in readings.items()},
    )
    said = [by_answer(answer) for both in answers for answer in both]
    print(f"\nIt answered A {said.count(1)} times, B {said.count(0)} times and tie {said.count(0.5)} times.")


if __name__ == "__main__":
    main()
