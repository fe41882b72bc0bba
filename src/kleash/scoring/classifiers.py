"""A sequence classifier, or an implicit reward model, as a reward."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from kleash.data.records import Reply
from kleash.devices.placement import Placement
from kleash.errors import InputError
from kleash.models.classifier import Classifier, read_classifier
from kleash.models.finding import find_model
from kleash.models.implicit_reward import REFERENCE, ImplicitReward, read_scoring_model, stored_floor
from kleash.models.loader import Loaded, load_models
from kleash.models.members import averaged, with_adapter
from kleash.models.memory import Workload
from kleash.models.spec import ModelSpec
from kleash.runs.files import read_json
from kleash.runs.folder import digest
from kleash.runs.layout import RECORD
from kleash.scoring.formats import Formatting
from kleash.scoring.members import START, Members, ensemble_containing
from kleash.scoring.scorer import Scorer, ScoringContext, ScoringError, describe_reply
from kleash.settings.shared import RewardFormat, Running
from kleash.terminal import warn
from kleash.tokenization.chat import lacks_space
from kleash.tokenization.sequences import PROMPT_CUT, REPLY_CUT
from kleash.tokenization.templates import has_turns

# The cosine of two matrices is near 1 if they were tuned from one start, and near 0 if drawn apart.
_SHARED_START_COSINE = 0.5
# A reward is loaded first, and must leave room for the policy.
_MOST_OF_FREE_MEMORY = 0.25


class ClassifierScorer:
    may_change_on_resume = False
    uses_format = True

    def __init__(
        self,
        model: Classifier,
        fingerprint: str,
        column: int,
        name: str,
        formatting: Formatting,
        family: Members | None = None,
    ) -> None:
        self.model, self.column, self.name = model, column, name
        self.identity = self.version = self.fingerprint = f"classifier {fingerprint} {column}"
        if family is not None:
            # An ensemble's members and their average are no independent judges of each other.
            self.identity = f"classifier {family.fingerprint} {column}"
        self.warned_of: set[str] = set()
        self.formatting = formatting
        known = model.tokenizer.known_format
        self._must_guess = formatting.is_guessed and known is None
        self.model = self._in_format((known or "plain") if formatting.format == "auto" else formatting.format)

    @property
    def network(self) -> Any:
        return self.model.network

    def _in_format(self, format_: RewardFormat) -> Classifier:
        formatting = self.formatting
        flag = f"{self.name}, {formatting.flag}-format"
        return replace(
            self.model, tokenizer=self.model.tokenizer.with_format(format_, formatting.conventions, flag)
        )

    def choose_format(self, replies: Sequence[Reply]) -> None:
        """For a model with no chat template: keep a reply apart from its prompt, unless it continues it."""
        if not self._must_guess:
            return
        self._must_guess = False
        if self._are_turns(replies):
            # One-output encoders, such as OpenAssistant's reward models, are trained on pairs of texts.
            takes_pairs = self.network.config.num_labels == 1 and self.model.tokenizer.pretrained.sep_token
            self.model = self._in_format("pair" if takes_pairs else "transcript")
        tokenizer = self.model.tokenizer
        shown = tokenizer.pretrained.decode(list(tokenizer.encode(replies[0])[0]))
        self.formatting.announce(self.name, tokenizer.format, shown, "pair, transcript or plain")

    def _are_turns(self, replies: Sequence[Reply]) -> bool:
        if policy := self.formatting.policy:
            return all(policy.is_chat(reply.prompt) for reply in replies)
        joins_cleanly = self.model.tokenizer.text.joins_cleanly
        run_together = [
            has_turns(one) or (lacks_space(one) and joins_cleanly(one.prompt.text, one.text))
            for one in replies
        ]
        return 2 * sum(run_together) > len(replies)

    def score(self, replies: Sequence[Reply], context: ScoringContext) -> Sequence[Any]:
        sequences, cuts = zip(*map(self.model.tokenizer.encode, replies), strict=True)
        for reply, tokens in zip(replies, sequences, strict=True):
            if not tokens:
                raise ScoringError(
                    f"{self.name} finds no tokens in {describe_reply(reply)}. Check its tokenizer."
                )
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
                f"{self.name} reads at most {self.model.tokenizer.context} tokens, so {cut} in {count} of "
                f"{total} texts. A policy can exploit what its reward does not see: shorten the prompts or "
                "lower --max-new-tokens."
            )


def open_classifier(
    spec: Any, label: str | None, running: Running, formatting: Formatting
) -> ClassifierScorer:
    flag = formatting.flag
    source = find_model(spec, flag, running.trust_remote_code, rules=formatting.conventions.rules)
    name = source.title + (f":{label}" if label else "")
    if (floor := stored_floor(source)) is not None:
        if label is not None:
            raise InputError(
                f"{flag} {source.name} is an implicit reward model, with no labels. Leave out :{label}."
            )
        return ClassifierScorer(*_load_implicit(source, floor, running), 0, name, formatting)

    loaded = _load(source, 1, running, lambda placement: [read_classifier(source, placement)])
    column = label_column(loaded.frozen[0].network.config, label, f"{flag} {source.name}")
    return ClassifierScorer(
        _as_trained(loaded.frozen[0], source),
        loaded.fingerprints[0],
        column,
        name,
        formatting,
        ensemble_containing(source.base),
    )


def _load_implicit(source: ModelSpec, floor: float, running: Running) -> tuple[ImplicitReward, str]:
    """The model and its fingerprint."""
    specs = source, find_model(Path(source.base, REFERENCE), source.flag, running.trust_remote_code)
    loaded = load_models(
        source,
        lambda placement: [read_scoring_model(spec, placement) for spec in specs],
        Placement.choose(running),
        Workload(frozen=2),
        room=_MOST_OF_FREE_MEMORY,
    )
    tuned, reference = loaded.frozen
    return ImplicitReward.of(tuned, reference, floor), digest([*loaded.fingerprints, floor])


def _as_trained(model: Classifier, source: ModelSpec) -> Classifier:
    """A model in a `reward` run's folder was trained on the plain format, unless its files name another."""
    places = [Path(place).absolute() for place in (source.base, *source.adapters) if isinstance(place, str)]
    records = [folder / RECORD for place in places for folder in place.parents[:2]]
    if any(record.is_file() and read_json(record).get("command") == "reward" for record in records):
        model.tokenizer.known_format = model.tokenizer.known_format or "plain"
    return model


def _load(
    spec: ModelSpec, copies: int, running: Running, read: Callable[[Placement], list[Classifier]]
) -> Loaded[Classifier]:
    workload = Workload(frozen=copies, has_logits=False)
    return load_models(spec, read, Placement.choose(running), workload, room=_MOST_OF_FREE_MEMORY)


def open_members(members: Members, running: Running, formatting: Formatting) -> list[ClassifierScorer]:
    if missing := [folder for folder in members.folders if not folder.is_dir()]:
        raise InputError(f"--reward: {missing[0]} is missing. Restore it, or use --combine average-weights.")

    has_start = (members.folder / START).is_dir()
    folders = [members.folder / START] if has_start else members.folders
    sources = [find_model(folder, "--reward", running.trust_remote_code) for folder in folders]
    name = members.folder.absolute().parent.name

    def read(placement: Placement) -> list[Classifier]:
        models = [read_classifier(source, placement) for source in sources]
        return [with_adapter(models[0], folder) for folder in members.folders] if has_start else models

    loaded = _load(sources[0], len(sources), running, read)
    scorers = [
        ClassifierScorer(
            _as_trained(model, sources[0]),
            loaded.fingerprints[index],
            0,
            f"{name}/{index + 1}",
            formatting,
            members,
        )
        for index, model in enumerate(loaded.frozen)
    ]
    for scorer in scorers:
        scorer.warned_of = scorers[0].warned_of
    return scorers


def averaged_scorer(scorers: Sequence[Scorer]) -> ClassifierScorer:
    models = [
        scorer
        for scorer in scorers
        if isinstance(scorer, ClassifierScorer) and not isinstance(scorer.model, ImplicitReward)
    ]
    if len(models) < len(scorers) or any(
        _architecture(model) != _architecture(models[0]) for model in models
    ):
        raise InputError(
            "--combine average-weights needs classifiers with one architecture, vocabulary and label. "
            "Combine these another way, such as mean."
        )
    first, *others = (scorer.network for scorer in models)
    for other in others:
        matrices = [(a, b) for a, b in zip(first.parameters(), other.parameters(), strict=True) if a.ndim > 1]
        if any(
            (a.float() * b.float()).sum() < _SHARED_START_COSINE * a.norm() * b.norm() for a, b in matrices
        ):
            warn(
                "These rewards seem not to share a start, down to their heads, so their averaged weights may "
                "mean nothing. Fit them with one `kleash reward --members N`, or use --combine mean."
            )
            break
    model = averaged(models[0].model, [first, *others])
    return ClassifierScorer(
        model,
        model.fingerprint(),
        models[0].column,
        "+".join(scorer.name for scorer in models),
        models[0].formatting,
    )


def _architecture(scorer: ClassifierScorer) -> tuple[Any, ...]:
    shapes = {name: weight.shape for name, weight in scorer.network.named_parameters()}
    return shapes, scorer.column, scorer.model.tokenizer.for_export().get_vocab()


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
