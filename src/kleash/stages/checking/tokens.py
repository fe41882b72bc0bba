"""The tokens that a model would be given for a file's records, and which of them it would be trained on."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from kleash.data.layouts.cells import Record
from kleash.data.records import Comparison, Prompt, Reply
from kleash.data.survey import Spread
from kleash.models.finding import find_model
from kleash.models.spec import chat_tokenizer
from kleash.settings.inspection import CheckSettings
from kleash.tokenization.chat import ChatTokenizer
from kleash.tokenization.sequences import Example
from kleash.tokenization.templates import UnusableRow

_RECORDS_ENCODED = 1000


@dataclass(frozen=True)
class TokenSequence:
    """What a model is given for one reply, or for a prompt alone."""

    title: str
    ids: tuple[int, ...]
    trained: tuple[int, ...]
    """The positions in `ids` that the loss is taken on."""
    spans: tuple[tuple[bool, str], ...]
    """The text, in stretches that are trained or not."""


@dataclass(frozen=True)
class TokenSurvey:
    first: tuple[TokenSequence, ...]
    """The sequences of the first record."""
    encoded: int
    """How many records, spread evenly over the file, the figures come from."""
    lengths: Spread
    context: int
    over_context: int
    unusable: Mapping[str, int]


def survey_tokens(records: Sequence[Record], settings: CheckSettings) -> TokenSurvey:
    spec = find_model(settings.policy, "--policy", settings.trust_remote_code, settings.tokenizer)
    tokenizer = chat_tokenizer(spec, settings, records)
    count = min(len(records), _RECORDS_ENCODED)
    first: tuple[TokenSequence, ...] = ()
    lengths: list[int] = []
    failures: list[UnusableRow] = []
    for record in (records[index * len(records) // count] for index in range(count)):
        try:
            examples = list(_examples(tokenizer, record))
        except UnusableRow as failure:
            failures.append(failure)
            continue
        first = first or tuple(_spell_out(tokenizer, title, example) for title, example in examples)
        lengths.append(max(len(example.tokens) for _, example in examples))
    if not lengths:
        raise failures[0]
    too_long = sum(length > tokenizer.context for length in lengths)
    unusable = dict(Counter(failure.reason for failure in failures))
    return TokenSurvey(first, count, Spread.of(lengths), tokenizer.context, too_long, unusable)


def _examples(tokenizer: ChatTokenizer, record: Record) -> Iterator[tuple[str, Example]]:
    if isinstance(record, Prompt):
        yield "prompt", Example(tokenizer.prompt(record), ())
    elif isinstance(record, Reply):
        yield from (("completion", example) for example in tokenizer.examples(record))
    elif isinstance(record, Comparison):
        for title, reply in zip(("chosen", "rejected"), record.replies, strict=True):
            yield from ((title, example) for example in tokenizer.examples(reply))


def _spell_out(tokenizer: ChatTokenizer, title: str, example: Example) -> TokenSequence:
    trained = set(example.trained)
    spans: list[tuple[bool, str]] = []
    before = ""
    for is_trained, positions in groupby(range(len(example.tokens)), key=trained.__contains__):
        # Decoded from the start, since a stretch on its own may lose the space in front of it.
        ids = list(example.tokens[: max(positions) + 1])
        text = tokenizer.pretrained.decode(ids, clean_up_tokenization_spaces=False)
        spans.append((is_trained, text[len(before) :]))
        before = text
    return TokenSequence(title, example.tokens, tuple(example.trained), tuple(spans))
