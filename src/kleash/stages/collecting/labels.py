"""A judge's labels on the pairs of a file: each asked for once, and recorded as a model's."""

import shutil
from collections.abc import Sequence

import numpy as np

from kleash.data.labels import Label, Pair
from kleash.data.records import Reply
from kleash.errors import InputError
from kleash.labelling.store import LabelFile, labellers
from kleash.runs.output import batches
from kleash.scoring.judges import open_judge
from kleash.settings.inference import CollectSettings
from kleash.tokenization.chat import ChatTokenizer

_PAIRS_AT_ONCE = 128


class JudgeLabeller:
    def __init__(self, settings: CollectSettings, file: LabelFile, tokenizer: ChatTokenizer) -> None:
        self._file, self._tokenizer = file, tokenizer
        # A chat model's answers wait here until both orders of a pair are in the file.
        self._answers = file.path.with_name(f".{file.path.name}.answers")
        self.judge = open_judge(settings.judge, settings, self._answers, tokenizer.prompt_text)
        self.failed = 0
        names = {name for kind, name in labellers(file.pairs()) if kind == "model"}
        if others := sorted(names - {self.judge.name}):
            raise InputError(
                f"--out {file.path} was labelled by {others[0]}, and --judge is {self.judge.name}. "
                "Go back to that judge, or choose another --out."
            )
        if not names:
            self.judge.assess([], None)  # A wrong address or key shows before any sampling.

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
        firsts = [self._with_tokens(Reply(pair.prompt, pair.reply_a)) for pair in pairs]
        seconds = [self._with_tokens(Reply(pair.prompt, pair.reply_b)) for pair in pairs]
        opinions = self.judge.assess(firsts, seconds)
        if all(opinion.score is None for opinion in opinions):
            return [opinion.win for opinion in opinions]
        return [
            None if a.score is None or b.score is None else float(1 + np.sign(a.score - b.score)) / 2
            for a, b in zip(opinions, self.judge.assess(seconds, None), strict=True)
        ]

    def _with_tokens(self, reply: Reply) -> Reply:
        """For functions that read `completion_ids`."""
        return Reply(reply.prompt, reply.completion, token_ids=self._tokenizer.ids(reply.text))
