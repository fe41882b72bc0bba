"""The data of a `ppo` run: its prompts, any evaluation prompts, and any demonstrations for --sft-data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar

from kleash.data.columns import MissingColumn
from kleash.data.reader import Read, read_prompts, read_replies
from kleash.data.records import Prompt, Reply
from kleash.runs.folder import digest
from kleash.settings.base import rereadable
from kleash.settings.ppo import PPOSettings
from kleash.settings.reading import Reading
from kleash.supervised.datasets import encode_all, fingerprint_records
from kleash.supervised.sft import encode_demonstration
from kleash.terminal import note
from kleash.tokenization.chat import ChatTokenizer
from kleash.tokenization.sequences import Example

T = TypeVar("T")


@dataclass(frozen=True)
class PPOData:
    prompts: Sequence[Prompt]
    eval_prompts: Sequence[Prompt]
    sft: Read[Reply] | None

    @classmethod
    def read(cls, settings: PPOSettings) -> Self:
        """Each entry of --columns applies to whichever of --prompts and --sft-data has that column."""
        sft, optional = None, set[str]()
        if settings.sft_data is not None:
            sft, reading = _read(read_replies, settings.sft_data, "sft_data", settings, set(settings.columns))
            optional = set(reading.columns)
        read = partial(read_prompts, has_environment=settings.environment is not None)
        prompts, reading = _read(read, settings.prompts, "prompts", settings, optional)
        if settings.eval_prompts is None:
            return cls(prompts.records, (), sft)
        held_out, _ = _read(read, settings.eval_prompts, "eval_prompts", reading, optional)
        return cls(prompts.records, held_out.records, sft)

    @property
    def demonstrations(self) -> Sequence[Reply]:
        return () if self.sft is None else self.sft.records

    @property
    def fingerprints(self) -> dict[str, str]:
        found = {
            name: digest((prompt.key, prompt.columns) for prompt in prompts)
            for name, prompts in (("prompts", self.prompts), ("eval_prompts", self.eval_prompts))
        }
        return found if self.sft is None else {**found, "sft_data": fingerprint_records(self.sft)}

    def encode_demonstrations(self, tokenizer: ChatTokenizer) -> list[list[Example]]:
        if self.sft is None:
            return []
        encoded, _ = encode_all(self.sft, lambda one: encode_demonstration(one, tokenizer, tokenizer.context))
        return [examples for _, examples in encoded]


def _read(
    read: Callable[..., Read[T]], source: Any, name: str, reading: Reading, optional: set[str]
) -> tuple[Read[T], Reading]:
    """The records, and how they were read: without those `optional` roles whose column the source lacks."""
    source = rereadable(source)
    while True:
        try:
            found = read(source, reading, name=name)
        except MissingColumn as missing:
            if missing.role not in optional & reading.columns.keys():
                raise
            columns = {role: column for role, column in reading.columns.items() if role != missing.role}
            reading = Reading(columns=columns, encoding=reading.encoding, skip_bad_rows=reading.skip_bad_rows)
        else:
            note(found.summary())
            return found, reading
