"""Model cards: a README.md that says truly how a model was made, and nothing private.

It is built from the run's stored files alone, so that one can be written for any run, at any time.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from huggingface_hub import try_to_load_from_cache

from kleash.runs.files import atomic_text, read_json
from kleash.runs.folder import FREE_TO_CHANGE
from kleash.runs.layout import (
    ADAPTER,
    CHECKPOINTS,
    EXPORT,
    MEMBERS,
    MODEL,
    RECORD,
    START,
    START_RECORD,
    VERDICT,
)
from kleash.settings.base import flag_name
from kleash.world import rank0_only

CARD = "README.md"

_METHODS = {
    "gae": ("ppo", "PPO"),
    "rloo": ("rloo", "RLOO"),
    "grpo": ("grpo", "GRPO"),
    "ppo": ("ppo", "PPO's clipped objective, with a custom advantage function"),
    "sft": ("sft", "supervised fine-tuning (SFT)"),
    "dpo": ("dpo", "direct preference optimization (DPO)"),
    "watch": ("watched", "another trainer"),
    "reward": ("reward-model", "the Bradley-Terry loss, as a reward model"),
}
_FIGURES = {
    "reward": "Reward",
    "judge": "Judge's score",
    "win_rate": "Win rate",
    "kl": "KL, in nats per reply",
}


def _without_effect(settings: Mapping[str, Any]) -> Iterator[str]:
    """A run records the defaults of parts that it did not use. A card would seem to say that it did."""
    if not (settings.get("tools") or settings.get("environment")):
        yield "max_turns"
    if not settings.get("sft_data"):
        yield "sft_weight"
    if settings.get("combine") != "mean-minus-spread":
        yield "spread_weight"
    if settings.get("advantage") != "gae":
        yield from ("critic", "gae_lambda", "value_clip", "value_weight")


# These hold text, in which a leading slash, as in "/no_think", does not begin a path.
_TEXTS = ("system_prompt", "stop", "template_options")

_URL = re.compile(r"\b[a-z][a-z0-9+.-]*://[^\s\"'<>]+", re.IGNORECASE)
_ROOT = r"(?:~\w*[/\\]|\.\.[/\\]|[A-Za-z]:[/\\]|/|\\\\)"
_PATH = re.compile(rf"(?<![\w/.<>*)]){_ROOT}(?:[^\s/\\\"'`]+[/\\])+(?=[^\s/\\])")
_KEY = re.compile(r"\b(?:hf_[A-Za-z0-9]{16,}|sk-[\w-]{16,})")
_SECRET_NAME = re.compile(r"(api|access|auth)_?(key|token)|secret|password", re.IGNORECASE)


def hub_name(place: str | None) -> str | None:
    """The hub's model that this is, or that this export or checkpoint descends from, if that is known."""
    if not place:
        return None
    if (path := Path(place)).is_absolute() or path.is_dir():
        with suppress(OSError, ValueError):
            if path.parent.name == CHECKPOINTS:
                return read_json(path.parent.parent / START / START_RECORD).get("hub_name")
            card = (path / CARD).read_text(encoding="utf-8")
            if "\n- kleash\n" in card and (named := re.search(r"^base_model: (.+)$", card, re.MULTILINE)):
                return json.loads(named[1])
        return None
    # A folder that has since gone may be named like a hub's model, but it is not in the hub's cache.
    name, _, revision = place.partition("@")
    with suppress(ValueError):
        for file in ("config.json", "adapter_config.json"):
            if isinstance(try_to_load_from_cache(name, file, revision=revision or None), str):
                return name
    return None


def public(value: Any, is_text: bool = False) -> Any:
    """Without what locates or unlocks anything: a path is cut to its last part, and a URL is left out."""
    if isinstance(value, Mapping):
        return {
            key: "<secret>" if _SECRET_NAME.search(key) else public(one, is_text)
            for key, one in value.items()
        }
    if isinstance(value, list):
        return [public(one, is_text) for one in value]
    if not isinstance(value, str):
        return value
    text = _KEY.sub("<secret>", _URL.sub("<server>", value))
    if not is_text and re.match(_ROOT, text) and "\n" not in text:  # As a whole, a path may have spaces.
        return PureWindowsPath(text).name
    return _PATH.sub("", text)


@dataclass(frozen=True)
class Card:
    run: Path
    result: Mapping[str, Any] | None
    """What the run ended with, or None if it is unfinished."""
    step: int | None = None
    """For a checkpoint that is not the run's exported model, its step."""
    dtype: str | None = None
    """For weights in another precision than the run exported them in."""
    verdict_of: Path | None = None
    """The folder of a recipe's verdict, which stands in for that of its last round."""

    def write(self, folder: Path) -> None:
        adapter = folder / "adapter_config.json"
        config = json.loads(adapter.read_bytes()) if adapter.exists() else None
        with atomic_text(folder / CARD) as file:
            file.write("\n".join(self._lines(config, is_member=folder.parent.name == MEMBERS)) + "\n")

    def _lines(self, adapter: Mapping[str, Any] | None, is_member: bool) -> Iterator[str]:
        record = read_json(self.run / RECORD, command=str, settings=dict, resolved=dict)
        command, settings = record["command"], record["settings"]
        tag, method = _METHODS.get(str(settings.get("advantage"))) or _METHODS[command]
        trainer = record["resolved"].get("trainer")
        start, hub = self._start({"policy": record["resolved"]["policy"]} if trainer else settings)
        verdict = self._verdict()
        is_judged = self.step is None and self.dtype is None and not is_member
        # The hub applies an adapter to its `base_model`, so a further ancestor will not do.
        base = hub
        if adapter is not None:
            place = adapter.get("base_model_name_or_path") or ""
            base = None if Path(place).is_dir() or Path(place).is_absolute() else hub_name(place) or None
            is_judged &= not (self.run / EXPORT).exists()
        yield "---"
        yield f"library_name: {'transformers' if adapter is None else 'peft'}"
        if not settings.get("implicit"):
            yield f"pipeline_tag: text-{'classification' if command == 'reward' else 'generation'}"
        if base:
            yield f"base_model: {json.dumps(base)}"
            yield f"base_model_relation: {'finetune' if adapter is None else 'adapter'}"
        yield from ("tags:", "- kleash", f"- {tag}")
        if verdict and is_judged:
            yield f"kleash_verdict: {verdict['verdict']}"
        yield from ("---", "", f"# {start}, trained with {trainer or method}", "")
        descent = f", which descends from `{hub}`" if hub and not start.startswith(hub) else ""
        version = record.get("versions", {}).get("kleash", "")
        verb = "Watched" if trainer else "Trained"
        yield f"{verb} with `kleash {command}` (kleash {version}), starting from `{start}`{descent}."
        yield from self._what(record, adapter, is_member)
        yield from ("", "## Verdict", "")
        yield from self._evidence(verdict, is_member, adapter is not None)
        yield from ("", "## Settings", "", "| Setting | Value |", "|---|---|")
        left_out = {*FREE_TO_CHANGE, *_without_effect(settings)}
        for name, given in settings.items():
            value = record["resolved"].get(name) if given is None or name == "dtype" else given
            if name not in left_out and value is not None and value not in ([], {}):
                shown = json.dumps(public(value, name in _TEXTS), ensure_ascii=False)
                shown = shown.replace("|", "\\|").replace("`", "\\u0060")
                yield f"| `{flag_name(name)}` | `{shown}` |"

    def _start(self, settings: Mapping[str, Any]) -> tuple[str, str | None]:
        """The starting model's short name, and the hub's model that it is or descends from."""
        given = settings.get("policy", settings.get("base"))
        given = given if isinstance(given, str) else "<a loaded model>"
        stored = self.run / START / START_RECORD
        start = read_json(stored) if stored.exists() else {"name": given, "hub_name": hub_name(given)}
        is_hubs = start["hub_name"] == given.partition("@")[0]
        return given if is_hubs else public(start["name"]).strip("<>"), start["hub_name"]

    def _verdict(self) -> dict[str, Any] | None:
        path = (self.verdict_of or self.run) / VERDICT
        return (
            read_json(path, verdict=str, figures=dict) if self.result is not None and path.exists() else None
        )

    @property
    def _exported_step(self) -> int | None:
        return None if self.result is None else self.result.get("exported_step", self.result.get("steps"))

    def _what(
        self, record: Mapping[str, Any], adapter: Mapping[str, Any] | None, is_member: bool
    ) -> Iterator[str]:
        settings, rank = record["settings"], record["resolved"].get("lora_rank")
        step = self._exported_step if self.step is None else self.step
        total = "a run that is unfinished" if self.result is None else self.result["steps"]
        yield (
            f"These are the weights after step {step} of {total}."
            if step
            else "They are the starting weights."
        )
        if ends := [end for end in record["resolved"].get("earlier_steps", ()) if end < (step or 0)]:
            yield (
                f"The run was extended from `--steps` {', then '.join(map(str, ends))}. "
                "An extension starts the learning rate's schedule again."
            )
        if self.verdict_of is not None:
            yield "That run was the last round of a recipe (`kleash run`)."
        if adapter is not None:
            place = adapter.get("base_model_name_or_path")
            onto = f"`{public(place)}`" if place else "the starting model"
            if place and Path(place) == (self.run / START).resolve():
                onto = f"the run's copy of the starting weights, in `{START}/`"
            yield f"This is a LoRA adapter of rank {adapter.get('r')}, which peft applies to {onto}."
        else:
            how = f"LoRA of rank {rank}, merged into the weights" if rank else "full fine-tuning"
            dtype = self.dtype or {**record["resolved"], **settings}.get("export_dtype", "float32")
            yield f"Training was {how}. They are stored in {dtype}."
        if settings.get("implicit"):
            yield (
                "It is an implicit reward model: a language model that scores a reply by how much likelier "
                "it finds the reply's tokens than its starting model does. Use it through `kleash score` or "
                "`--reward`. Loaded as a sequence classifier, it would get a random head."
            )
        if settings.get("quantize"):
            yield "The adapters were trained over a 4-bit copy of the starting model."
        if (members := settings.get("members", 1)) > 1:
            yield f"It is {'one' if is_member else 'the average'} of an ensemble's {members} members."
        if settings.get("system_prompt"):
            yield "It was trained with the system prompt below, which its chat template does not add."

    def _evidence(
        self, verdict: Mapping[str, Any] | None, is_member: bool, is_adapter: bool
    ) -> Iterator[str]:
        if self.result is None:
            yield "None. The run is unfinished, and this checkpoint has not been judged."
        elif self.step is not None:
            yield f"None. The run's final evaluation was of step {self._exported_step}, and not this one."
        elif is_member:
            yield "None. The run's final evaluation was of the whole ensemble."
        else:
            if self.dtype is not None:
                yield f"This copy in {self.dtype} was not evaluated. The figures are of the original.\n"
            elif is_adapter and (self.run / EXPORT).exists():
                yield "What follows is of the run's merged model, which differs from this one.\n"
            yield from _figures(self.result) if verdict is None else _judged(verdict)


def _interval(estimate: Mapping[str, Any]) -> str:
    mean, low, high = (estimate.get(key) for key in ("mean", "low", "high"))
    return (
        "unknown"
        if mean is None
        else f"{mean:.3g}" + ("" if None in (low, high) else f" ({low:.3g} to {high:.3g})")
    )


def _judged(verdict: Mapping[str, Any]) -> Iterator[str]:
    figures = verdict["figures"]
    yield f"**{verdict['verdict']}**: {public(verdict.get('sentence', ''))}"
    yield from ("", f"Against the reference, on {figures.get('prompts')} prompts, with 95% intervals:", "")
    for name, title in _FIGURES.items():
        if not (figure := figures.get(name)) or (name == "judge" and figures.get("judge_compares")):
            continue
        if "difference" in figure:
            ends = f"{figure['before']:.3g} before and {figure['after']:.3g} after"
            yield f"- {title}: {ends}, a change of {_interval(figure['difference'])}."
        else:
            yield f"- {title}: {_interval(figure)}."
    # A finding's examples, and the phrases in its sentence, are the user's data.
    if kinds := dict.fromkeys(finding["kind"] for finding in verdict.get("findings", ())):
        yield f"- Findings: {', '.join(kinds)}."
    yield from (f"- Note: {public(caveat)}" for caveat in verdict.get("caveats", ()))


def _figures(result: Mapping[str, Any]) -> Iterator[str]:
    yield "None. This kind of run compares no replies."
    if "loss" in result:
        before, after = result["loss_before"], result["loss"]
        yield f"Its evaluation loss went from {before:.3f} to {after:.3f} nats per token."
    if accuracy := result.get("figures", {}).get("accuracy"):
        yield f"Its accuracy on the evaluation pairs is {_interval(accuracy)}, with a 95% interval."


@rank0_only
def write_cards(run: Path, result: Mapping[str, Any]) -> None:
    """For each model and adapter that a run has exported."""
    members = (folder for folder in (run / MEMBERS).glob("*") if folder.name.isdecimal())
    for folder in (run / MODEL, run / ADAPTER, *members):
        if folder.is_dir():
            Card(run, result).write(folder)
