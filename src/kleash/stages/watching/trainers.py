"""What `watch` reads from a transformers or TRL trainer. Nothing here imports TRL, or changes the trainer."""

from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import IterableDataset

from kleash.data.columns import ROLES, plain
from kleash.data.dumps import Dumped, as_content, from_columns
from kleash.data.limits import BadRow
from kleash.data.reader import read_prompts
from kleash.data.records import Prompt
from kleash.errors import InputError
from kleash.models.language_model import require_decoder
from kleash.models.spec import ModelSpec, describe_model
from kleash.runs.lineage import prompt_hash
from kleash.settings.base import refuse_unused
from kleash.settings.watch import WatchSettings
from kleash.terminal import note
from kleash.tokenization.chat import ChatTokenizer
from kleash.tokenization.prompts import EncodedPrompt, encode_prompts

_USE_THE_FOLDER = "Let it save checkpoints, and run kleash watch on their folder."


def with_trainers_settings(trainer: Any, settings: WatchSettings) -> WatchSettings:
    """What was not given is as the trainer has it."""
    refuse_unused(settings, ["quantize"], "the trainer's model is evaluated as it is")
    args = trainer.args
    return replace(
        settings,
        guard=settings.guard or "stop",
        temperature=settings.temperature or _sampling_option(trainer, "temperature", "temperature") or 1.0,
        template_options={**(getattr(args, "chat_template_kwargs", None) or {}), **settings.template_options},
        device=args.device.type if settings.device == "auto" else settings.device,
        # TRL never puts a string through the chat template.
        prompt_format="raw"
        if settings.prompt_format == "auto" and _has_prompts(trainer)
        else settings.prompt_format,
        tokenizer=settings.tokenizer or trainer.processing_class,
    )


def _sampling_option(trainer: Any, name: str, *overrides: str) -> Any:
    """TRL's `generation_kwargs` override its other settings, under the names that its sampler uses."""
    given = getattr(trainer.args, "generation_kwargs", None) or {}
    return next((given[key] for key in overrides if key in given), getattr(trainer.args, name, None))


def describe_policy(trainer: Any, settings: WatchSettings) -> ModelSpec:
    """Refuse a trainer whose model cannot be sampled from as it is."""
    plugin = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
    model = trainer.model
    if trainer.is_fsdp_enabled or getattr(plugin, "zero_stage", 0) == 3:
        raise InputError(f"The trainer shards its model, so no process holds it whole. {_USE_THE_FOLDER}")
    if len({weight.device for weight in model.parameters()}) > 1:
        raise InputError(f"The trainer's model is spread over several devices. {_USE_THE_FOLDER}")
    if getattr(config := getattr(model, "config", None), "quantization_config", None):
        raise InputError(f"The trainer's model is quantized. {_USE_THE_FOLDER} It takes --quantize 4bit.")
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise InputError("The trainer trains a soft prompt, which kleash cannot sample from. Use LoRA.")
    if any(getattr(trainer, name, None) for name in ("tools", "environment_factories", "rollout_func")):
        raise InputError(
            "The trainer has tools, an environment or a rollout function, and watch samples only single "
            "replies. Pass log_completions=True to it, and run kleash watch on its dumps."
        )
    if settings.tokenizer is None and config is not None and not config.name_or_path:
        raise InputError("The trainer has no tokenizer. Give it a processing_class, or pass tokenizer=.")
    spec = describe_model(model, "The trainer's model", settings.trust_remote_code, settings.tokenizer)
    require_decoder(spec)
    return spec


def held_out_prompts(trainer: Any, settings: WatchSettings, tokenizer: ChatTokenizer) -> list[EncodedPrompt]:
    """In the form of the trainer's own prompts, and under its length limit."""
    prompts = _read_held_out(trainer, settings)
    if isinstance(_first_row(trainer).get("prompt"), list):  # Its rewards then expect messages too.
        prompts = [replace(prompt, content=prompt.messages) for prompt in prompts]
    own_limit = _sampling_option(trainer, "max_completion_length", "max_new_tokens", "max_tokens")
    own_limit = None if settings.max_new_tokens else own_limit
    limit = 1 if own_limit else settings.max_new_tokens
    encoded = encode_prompts(prompts, tokenizer, limit, settings.skip_bad_rows)
    if not own_limit:
        return encoded
    return [
        replace(one, max_new_tokens=min(own_limit, tokenizer.context - len(one.tokens))) for one in encoded
    ]


def _read_held_out(trainer: Any, settings: WatchSettings) -> Sequence[Prompt]:
    first = _first_row(trainer)
    if "prompt" in first:
        # TRL adds no such column to a prompt, and passes it to the rewards. Only DPO reads `tools`.
        roles = ("system", "history", "tools") if hasattr(trainer, "reward_funcs") else ("system", "history")
        unused = {role: "" for role in roles if {*map(plain, first)}.intersection(ROLES[role])}
        settings = replace(settings, columns={**unused, **settings.columns})
    if settings.prompts is not None:
        read = read_prompts(settings.prompts, settings, name="prompts")
    elif trainer.eval_dataset is None:
        raise InputError("watch needs prompts that the trainer does not train on. Pass them as prompts=.")
    elif isinstance(trainer.eval_dataset, Mapping):
        raise InputError("The trainer's eval_dataset holds several datasets. Pass one of them as prompts=.")
    else:
        try:
            read = read_prompts(trainer.eval_dataset, settings, name="eval_dataset")
        except InputError as error:
            raise InputError(f"{error} Or pass held-out prompts, as text, with prompts=.") from error
    note(read.summary())
    return read.records


def replies_per_step(trainer: Any) -> int:
    """A trainer that samples nothing does less for each row, so its rows count for half."""
    args = trainer.args
    rows = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    return rows if hasattr(trainer, "reward_funcs") else max(rows // 2, 1)


@dataclass(frozen=True)
class TrainingData:
    overlap: frozenset[str] = frozenset()
    """The keys of the held-out prompts that are in it."""
    hashes: frozenset[str] = frozenset()
    """Of all its prompts, if it has them as text."""
    was_read: bool = False


def read_training_data(
    trainer: Any, held_out: Sequence[EncodedPrompt], tokenizer: ChatTokenizer
) -> TrainingData:
    """A stream is left alone, since reading it could use it up, or never end."""
    data, first = trainer.train_dataset, _first_row(trainer)
    if not _is_stream(data) and "prompt" in first:
        hashes: set[str] = set()
        for value in _column(data, "prompt"):
            with suppress(BadRow):
                prompt = Prompt(as_content(value, "prompt"))
                hashes |= {prompt_hash(one) for one in (prompt, _stripped(prompt), _without_system(prompt))}
        found = (one.prompt for one in held_out if prompt_hash(_stripped(one.prompt)) in hashes)
        return TrainingData(frozenset(prompt.key for prompt in found), frozenset(hashes), True)
    if not _is_stream(data) and "input_ids" in first:
        return TrainingData(_beginning_a_text(_column(data, "input_ids"), held_out, tokenizer), was_read=True)
    return TrainingData()


def latest_rollouts(trainer: Any) -> list[Dumped]:
    """The last batch that GRPO or RLOO sampled, from all processes. They keep it for their own logs."""
    with suppress(AttributeError, KeyError, TypeError, ValueError, BadRow):
        logs = trainer._logs  # It is not public, and may change.
        # Rewards with one name, such as two lambdas, overwrite each other there. Their sum is then unknown.
        rewards = logs["rewards"] if len(logs["rewards"]) == len(trainer.reward_funcs) else {}
        return from_columns(logs["prompt"], logs["completion"], rewards, logs["advantages"])
    return []


def _stripped(prompt: Prompt) -> Prompt:
    """A file of prompts loses the space at the end of each."""
    return Prompt(prompt.content.strip() if isinstance(prompt.content, str) else prompt.content)


def _without_system(prompt: Prompt) -> Prompt:
    """A held-out question was trained on, even if training put a system message before it."""
    return Prompt(tuple(turn for turn in prompt.messages if turn["role"] != "system"))


def _beginning_a_text(
    rows: Iterator[Any], held_out: Sequence[EncodedPrompt], tokenizer: ChatTokenizer
) -> frozenset[str]:
    """The keys of the prompts with which a row of token ids begins, or a text that is packed into it.

    Token ids do not say whether the texts went through the chat template, so both forms are looked for.
    """
    special = {*tokenizer.stop_ids, tokenizer.pretrained.bos_token_id, tokenizer.pretrained.pad_token_id}

    def after_specials(tokens: Sequence[int]) -> list[int]:
        return [
            i
            for i, token in enumerate(tokens)
            if token not in special and (not i or tokens[i - 1] in special)
        ]

    keys = {
        form[next(iter(after_specials(form)), 0) :]: one.prompt.key
        for one in held_out
        for form in (one.tokens, tokenizer.ids(one.prompt.text))
        if form
    }
    lengths, found = set(map(len, keys)), set()
    for row in rows:
        tokens = tuple(row.tolist() if hasattr(row, "tolist") else row)
        found |= {keys.get(tokens[at : at + size]) for at in after_specials(tokens) for size in lengths}
    return frozenset(filter(None, found))


def _is_stream(data: Any) -> bool:
    return isinstance(data, IterableDataset) or not isinstance(data, Sized)


def _first_row(trainer: Any) -> Mapping[str, Any]:
    data = trainer.train_dataset
    if not _is_stream(data):
        row = data[0] if len(data) else {}
    else:  # A Hugging Face stream starts again for each reader. Others may not.
        row = next(iter(data), {}) if hasattr(data, "column_names") else {}
    return row if isinstance(row, Mapping) else {}


def _has_prompts(trainer: Any) -> bool:
    return "prompt" in _first_row(trainer)


def _column(data: Any, name: str) -> Iterator[Any]:
    if name in getattr(data, "column_names", ()) and data.format["type"] != "custom":
        return (value for batch in data.select_columns(name).iter(1000) for value in batch[name])
    return (data[index][name] for index in range(len(data)))
