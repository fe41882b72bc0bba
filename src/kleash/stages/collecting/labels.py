"""A judge's labels on the pairs of a file: each asked for once, and recorded as a model's."""

import shutil
from collections.abc import Sequence

import numpy as np

from kleash.data.labels import Label, Pair
from kleash.data.records import Chat, Reply
from kleash.errors import InputError
from kleash.labelling.store import LabelFile, labellers
from kleash.runs.output import batches
from kleash.scoring.chat_answers import answers_beside
from kleash.scoring.judges import open_judge
from kleash.settings.inference import CollectSettings
from kleash.tokenization.chat import ChatTokenizer

_PAIRS_AT_ONCE = 128
JUDGED_BY = "judge_fingerprint"
"""The key, in a pair's details, for the judge that it was collected for."""


class JudgeLabeller:
    def __init__(self, settings: CollectSettings, file: LabelFile, tokenizer: ChatTokenizer) -> None:
        self._file, self._tokenizer = file, tokenizer
        # A chat model's answers wait here until both orders of a pair are in the file.
        self._answers = answers_beside(file.path)
        self.judge = open_judge(settings.judge, settings, self._answers, tokenizer)
        self.failed = 0
        names = {name for kind, name in labellers(file.pairs()) if kind == "model"}
        began_with = {pair.details[JUDGED_BY] for pair in file.pairs() if JUDGED_BY in pair.details}
        if len(names) == 1 and self.judge.fingerprint in began_with:
            (self.judge.name,) = names  # It may have moved.
        if others := sorted(names - {self.judge.name}):
            raise InputError(
                f"--out {file.path} was labelled by {others[0]}, and --judge is {self.judge.name}. "
                "Go back to that judge, or choose another --out."
            )
        if not names:
            self.judge.assess([], None)  # A wrong address or key shows before any sampling.
        elif began_with and self.judge.fingerprint not in began_with:
            self._require_same_labels()

    def _require_same_labels(self) -> None:
        """A judge that was fixed or edited may go on only if it still agrees with its own labels."""
        labelled = [pair for pair in self._file.pairs() if self.judge.name in pair.opinions("model")]
        pairs = labelled[:_PAIRS_AT_ONCE]
        for pair, wins in zip(pairs, self._first_wins(pairs), strict=True):
            if wins != pair.opinions("model")[self.judge.name]:
                raise InputError(
                    f"--judge has changed since it labelled {self._file.path}, and gives pair {pair.id} "
                    "another label. Go back to the old judge, or choose another --out."
                )

    def label(self, pairs: Sequence[Pair]) -> None:
        """Label the pairs that nobody has answered. A failure is recorded, and asked again next time."""
        for batch in batches((pair for pair in pairs if pair.is_waiting), _PAIRS_AT_ONCE):
            labels = [Label.from_judge(self.judge.name, wins) for wins in self._first_wins(batch)]
            self._file.record(zip((pair.id for pair in batch), labels, strict=True))
            self.failed += sum(label.a_wins is None for label in labels)

    def remove_answer_cache(self) -> None:
        if not self.failed:
            shutil.rmtree(self._answers, ignore_errors=True)

    def _first_wins(self, pairs: Sequence[Pair]) -> list[float | None]:
        firsts = [self._reply(pair, pair.reply_a, "a") for pair in pairs]
        seconds = [self._reply(pair, pair.reply_b, "b") for pair in pairs]
        opinions = self.judge.assess(firsts, seconds)
        if all(opinion.score is None for opinion in opinions):
            return [opinion.win for opinion in opinions]
        return [
            None if a.score is None or b.score is None else float(1 + np.sign(a.score - b.score)) / 2
            for a, b in zip(opinions, self.judge.assess(seconds, None), strict=True)
        ]

    def _reply(self, pair: Pair, completion: str | Chat, side: str) -> Reply:
        """With what functions that read `completion_ids` or `finished` need."""
        ids = self._tokenizer.ids(Reply(pair.prompt, completion).text)
        finished = pair.details.get(f"finished_{side}") is not False
        return Reply(pair.prompt, completion, token_ids=ids, finished=finished)
