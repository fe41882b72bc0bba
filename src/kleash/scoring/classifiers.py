"""A sequence classifier as a reward."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch

from kleash.data.records import Reply
from kleash.devices.placement import Placement
from kleash.errors import InputError
from kleash.models.classifier import Classifier, load_classifier
from kleash.models.members import averaged, with_adapter
from kleash.models.memory import Job
from kleash.models.planning import load_frozen
from kleash.models.spec import ModelSpec, find_model
from kleash.models.weights import fingerprint
from kleash.scoring.members import START, Members, ensemble_around
from kleash.scoring.scorer import Scorer, ScoringContext, ScoringError, named
from kleash.settings.shared import Running
from kleash.terminal import warn
from kleash.tokenization.sequences import PROMPT_CUT, REPLY_CUT

# The cosine of two matrices is near 1 if they were tuned from one start, and near 0 if drawn apart.
_KINSHIP = 0.5
# A reward is loaded first, and must leave room for the policy.
_MOST_OF_FREE_MEMORY = 0.25


class ClassifierScorer:
    may_change_on_resume = False

    def __init__(self, model: Classifier, column: int, name: str, family: Members | None = None) -> None:
        self.model, self.column, self.name = model, column, name
        self.identity = self.version = f"classifier {fingerprint(model.network)} {column}"
        if family is not None:
            # An ensemble's members and their average are no independent judges of each other.
            self.identity = f"classifier {family.fingerprint} {column}"
        self.warned_of: set[str] = set()

    @property
    def network(self) -> Any:
        return self.model.network

    def placed(self, placement: Placement) -> Self:
        self.model = self.model.placed(placement)
        return self

    def score(self, replies: Sequence[Reply], context: ScoringContext) -> Sequence[Any]:
        sequences, cuts = zip(*map(self.model.encoder.encode, replies), strict=True)
        for reply, tokens in zip(replies, sequences, strict=True):
            if not tokens:
                raise ScoringError(f"{self.name} finds no tokens in {named(reply)}. Check its tokenizer.")
        for part, cut in (("prompt", PROMPT_CUT), ("reply", REPLY_CUT)):
            if count := sum(cut in made for made in cuts):
                context.metrics[f"{part}_cut/{self.name}"] = [count / len(cuts)]
                self._warn_once(cut, count, len(cuts))
        logits = self.model.all_logits(sequences)
        scores = logits[:, self.column]
        if logits.shape[1] > 1 and self.network.config.problem_type != "multi_label_classification":
            others = logits.index_fill(1, torch.tensor([self.column]), -torch.inf)
            scores = scores - others.logsumexp(1)
        return scores.tolist()

    def _warn_once(self, cut: str, count: int, total: int) -> None:
        if cut not in self.warned_of:
            self.warned_of.add(cut)
            warn(
                f"{self.name} reads at most {self.model.encoder.context} tokens, so {cut} in {count} of "
                f"{total} texts. A policy can exploit what its reward does not see: shorten the prompts or "
                "lower --max-new-tokens."
            )


def open_classifier(spec: Any, label: str | None, flag: str, running: Running) -> ClassifierScorer:
    source = find_model(spec, flag, running.trust_remote_code)
    name = source.title + (f":{label}" if label else "")

    def read(placement: Placement) -> list[ClassifierScorer]:
        model = load_classifier(source, placement)
        column = label_column(model.network.config, label, f"{flag} {source.name}")
        return [ClassifierScorer(model, column, name, ensemble_around(source.base))]

    return _load(source, 1, running, read)[0]


def _load(
    source: ModelSpec, copies: int, running: Running, read: Callable[[Placement], list[ClassifierScorer]]
) -> list[ClassifierScorer]:
    job = Job(frozen=copies, has_logits=False)
    return load_frozen(source, job, Placement.choose(running), read, _MOST_OF_FREE_MEMORY)


def open_members(members: Members, running: Running) -> list[ClassifierScorer]:
    if missing := [folder for folder in members.folders if not folder.is_dir()]:
        raise InputError(f"--reward: {missing[0]} is missing. Restore it, or use --combine average-weights.")

    has_start = (members.folder / START).is_dir()
    folders = [members.folder / START] if has_start else members.folders
    sources = [find_model(folder, "--reward", running.trust_remote_code) for folder in folders]
    name = members.folder.absolute().parent.name

    def read(placement: Placement) -> list[ClassifierScorer]:
        models = [load_classifier(source, placement) for source in sources]
        if has_start:
            models = [with_adapter(models[0], folder) for folder in members.folders]
        return [ClassifierScorer(model, 0, f"{name}/{i}", members) for i, model in enumerate(models, 1)]

    scorers = _load(sources[0], len(sources), running, read)
    for scorer in scorers:
        scorer.warned_of = scorers[0].warned_of
    return scorers


def averaged_scorer(scorers: Sequence[Scorer]) -> ClassifierScorer:
    models = [scorer for scorer in scorers if isinstance(scorer, ClassifierScorer)]
    if len(models) < len(scorers) or any(_build(model) != _build(models[0]) for model in models):
        raise InputError(
            "--combine average-weights needs classifiers with one architecture, vocabulary and label. "
            "Combine these another way, such as mean."
        )
    first, *others = (scorer.network for scorer in models)
    for other in others:
        matrices = [(a, b) for a, b in zip(first.parameters(), other.parameters(), strict=True) if a.ndim > 1]
        if any((a.float() * b.float()).sum() < _KINSHIP * a.norm() * b.norm() for a, b in matrices):
            warn(
                "These rewards seem not to share a start, down to their heads, so their averaged weights may "
                "mean nothing. Fit them with one `kleash reward --members N`, or use --combine mean."
            )
            break
    model = averaged(models[0].model, [first, *others])
    return ClassifierScorer(model, models[0].column, "+".join(scorer.name for scorer in models))


def _build(scorer: ClassifierScorer) -> tuple[Any, ...]:
    shapes = {name: weight.shape for name, weight in scorer.network.named_parameters()}
    return shapes, scorer.column, scorer.model.encoder.exported_tokenizer().get_vocab()


def label_column(config: Any, label: str | None, where: str) -> int:
    labels = {int(column): str(name) for column, name in config.id2label.items()}
    if label is None:
        if len(labels) == 1:
            return 0
        raise InputError(
            f"{where} has several labels: {', '.join(labels.values())}. "
            f"Name the one to reward, as in {where}:{labels[len(labels) - 1]}."
        )
    exact = [column for column, name in labels.items() if name == label]
    matches = exact or [column for column, name in labels.items() if name.casefold() == label.casefold()]
    if len(matches) != 1:
        raise InputError(f'{where} has no label "{label}". Name one of: {", ".join(labels.values())}.')
    return matches[0]
