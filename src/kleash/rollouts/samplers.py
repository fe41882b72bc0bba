"""--sampler: whether a command's models are sampled from in this process, or on a server."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kleash.models.language_model import LanguageModel
from kleash.models.loader import Loaded, Policies
from kleash.models.spec import ModelSpec
from kleash.rollouts.environment import Environment
from kleash.rollouts.generator import RolloutGenerator
from kleash.rollouts.server.opening import ServerJob, open_session
from kleash.rollouts.server.process import find_vllm
from kleash.rollouts.server.session import ServerSampler, Session
from kleash.rollouts.server.weights import START, Version
from kleash.rollouts.stopping import StopRule
from kleash.settings.inference import GenerateSettings
from kleash.settings.ppo import PPOSettings
from kleash.terminal import note
from kleash.tokenization.prompts import EncodedPrompt
from kleash.world import run_on_rank0, world

# Entries of a model's config that play no part in its forward pass.
_INCIDENTAL = ("_name_or_path", "_version", "dtype", "_token_id", "use_cache", "architectures")


@dataclass(frozen=True)
class Samplers:
    stop: Sequence[str]
    environment: Environment | None = None
    session: Session | None = None
    versions: dict[int, Callable[[int], Version]] = field(default_factory=dict)
    """For the `id` of each model that the server can hold: its version after so many steps."""

    def generator(self, model: LanguageModel, temperature: float | None = None) -> RolloutGenerator:
        sampler = None
        if self.session and (version_at := self.versions.get(id(model))):
            sampled_at = model.temperature if temperature is None else temperature
            sampler = ServerSampler(
                self.session, version_at, StopRule(model.tokenizer, self.stop), sampled_at
            )
        return RolloutGenerator(model, self.stop, sampler, temperature, self.environment)


def require_sampler(sampler: str) -> None:
    """Before a model is read, which can take minutes."""
    if sampler == "vllm":
        run_on_rank0(find_vllm)


@contextmanager
def training_samplers(
    settings: PPOSettings,
    policies: Policies,
    prompts: Sequence[EncodedPrompt],
    folder: Path,
    environment: Environment | None,
) -> Iterator[Samplers]:
    """For the policy and the reference. `prompts` are all that will be sampled for, in a run's `folder`."""
    if settings.sampler == "local":
        yield Samplers(settings.stop, environment)
        return
    policy, reference, trained = policies.policy, policies.reference, policies.trainable
    start = Version(START, policies.start, policies.savable[0])
    parameters = sum(weight.nbytes for weight in trained.parameters.values())
    copies = 3 * (2 if policies.critic_body else 1)  # Gradients, and Adam's two moments.
    job = ServerJob(
        settings.sampler,
        settings.server_timeout,
        folder / "sampler",
        folder / "vllm.log",
        policies.spec,
        start,
        [prompt.tokens for prompt in prompts],
        max(len(prompt.tokens) + prompt.max_new_tokens for prompt in prompts),
        trained,
        reserved=copies * parameters // (world().size if policy.placement.sharded else 1),
        overlaps=settings.max_staleness > 0,
        episode_tokens=environment.max_tokens if environment else 0,
    )

    def policy_at(step: int) -> Version:
        # An adapter is sent even before the first update, so that a refusal costs no work.
        is_start = step == 0 and trained.adapted is None
        return start if is_start else Version(f"the policy of step {step}", policy, trained)

    with open_session(job) as (session, weights):
        _fit_episodes(environment, session)
        versions: dict[int, Callable[[int], Version]] = {id(policy): policy_at}
        if not policies.starts_off_reference:
            versions[id(reference)] = lambda _: start
        elif _architecture(reference) == _architecture(policies.start) and weights.can_reload():
            versions[id(reference)] = lambda _: Version("the reference", reference, policies.savable[-1])
        else:
            note("The server cannot load --reference in the policy's place, so that is sampled locally.")
        yield Samplers(settings.stop, environment, session, versions)


@contextmanager
def frozen_samplers(
    settings: GenerateSettings,
    spec: ModelSpec,
    loaded: Loaded[LanguageModel],
    prompts: Sequence[EncodedPrompt],
    max_tokens: int,
    out: Path,
    environment: Environment | None,
) -> Iterator[Samplers]:
    """For one model, whose replies go to the file `out`. `prompts` are the first few."""
    if settings.sampler == "local":
        yield Samplers(settings.stop, environment)
        return
    # Nothing uses the log-probabilities, so a server whose own ignore the temperature will do.
    (model,) = loaded.frozen
    start = Version(START, replace(model, temperature=1.0), loaded.start)
    folder, log = out.with_name(f".{out.name}.sampler"), out.with_name(f"{out.stem}.vllm.log")
    tokens = [prompt.tokens for prompt in prompts]
    job = ServerJob(settings.sampler, settings.server_timeout, folder, log, spec, start, tokens, max_tokens)
    with open_session(replace(job, episode_tokens=environment.max_tokens if environment else 0)) as (
        session,
        _,
    ):
        _fit_episodes(environment, session)
        yield Samplers(settings.stop, environment, session, {id(model): lambda _: start})


def _fit_episodes(environment: Environment | None, session: Session) -> None:
    if environment and session.context < environment.max_tokens:
        environment.fit_in(session.context, "The server's --max-model-len")
        note(f"The server takes only {session.context} tokens, so an episode may have no more.")


def _architecture(model: LanguageModel) -> dict[str, Any]:
    return {k: v for k, v in model.network.config.to_dict().items() if not k.endswith(_INCIDENTAL)}
