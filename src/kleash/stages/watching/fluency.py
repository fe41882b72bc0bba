"""How likely the reference finds a dump's replies. Text alone does not show a slide into word salad."""

from collections.abc import Sequence
from dataclasses import replace

from kleash.data.records import Reply
from kleash.models.loader import PolicyLoader
from kleash.settings.watch import WatchSettings
from kleash.tokenization.sequences import Example


class Fluency:
    def __init__(self, settings: WatchSettings) -> None:
        if settings.prompt_format == "auto":  # A dump's strings are what the model read.
            settings = replace(settings, prompt_format="raw")
        loader = PolicyLoader.find(settings.reference, settings, "--reference")
        self._model = loader.load_frozen(settings.temperature or 1.0)[0]
        self.fingerprint = self._model.fingerprint()

    def __call__(self, replies: Sequence[Reply]) -> list[float | None]:
        """The mean log-probability of a token. None for an empty reply, an episode, or too long a prompt."""
        model, examples = self._model, {}
        for index, reply in enumerate(replies):
            if reply.prompt.text and reply.text and len(reply.turns) == 1:
                asked, written = model.tokenizer.prompt(reply.prompt), model.tokenizer.ids(reply.text)
                if written := written[: max(model.tokenizer.context - len(asked), 0)]:
                    examples[index] = Example.of(asked, written)
        found = dict(zip(examples, model.for_each(list(examples.values()), model.logprobs), strict=True))
        return [found[index].mean().item() if index in found else None for index in range(len(replies))]
