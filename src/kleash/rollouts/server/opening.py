"""Start a server or connect to a running one, and on the way out stop it or put it back as it was."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from kleash.errors import InputError, KleashError, brief
from kleash.models.places import split_revision, stored_file
from kleash.models.spec import ModelSpec
from kleash.models.trainable import TrainableModel
from kleash.rollouts.server.check import PROBE_TOKENS
from kleash.rollouts.server.client import Client, Refusal
from kleash.rollouts.server.process import LORA_RANKS, Launch, NoLoRASupport, running_vllm, share_gpus
from kleash.rollouts.server.session import Session
from kleash.rollouts.server.weights import ServerWeights, Version, clear_folder, is_plain_lora, write_weights
from kleash.runs.interrupts import interruptible
from kleash.terminal import note, warn
from kleash.tokenization.sequences import Tokens
from kleash.world import rank0_only, run_on_rank0, use_world, world

# More of a GPU than this is in use by another process only if that holds a model.
_ANOTHER_MODEL = 2 * 2**30


@dataclass(frozen=True)
class ServerJob:
    """What a command needs of a server."""

    sampler: str
    """"vllm", or a URL."""
    timeout: float
    folder: Path
    """For the adapters and weights that the server reads. It is deleted at the end."""
    log: Path
    spec: ModelSpec
    start: Version
    prompts: Sequence[Tokens]
    """A few, to check the server on."""
    max_tokens: int
    """Of the longest prompt with its reply."""
    trained: TrainableModel | None = None
    reserved: int = 0
    """The bytes that training has yet to allocate on each device, and will keep between updates."""
    overlaps: bool = False
    """Whether the server samples during the update."""
    episode_tokens: int = 0
    """The most that an episode may grow to. A server that is already running may take fewer."""


@contextmanager
def open_session(job: ServerJob) -> Iterator[tuple[Session, ServerWeights]]:
    """Every process enters this. The server then holds the starting model, and has passed its check."""
    is_ours, is_rank0 = job.sampler == "vllm", world().is_rank0
    job = replace(job, folder=job.folder.absolute())
    with interruptible(), ExitStack() as stack:
        if is_rank0:
            stack.callback(clear_folder, job.folder, keep_note=not is_ours)
        url, launch = _started(job, stack) if is_ours else (job.sampler, None)
        client = Client(url, job.timeout, job.log if is_ours else None)
        stack.callback(client.close)
        cards = _model_cards(client, job)
        if launch:
            weights = ServerWeights(
                client, job.folder, cards[0], job.start, (), takes_adapters=launch.lora_rank > 0
            )
            weights.root = _with_revision(launch.model)
            sleeps = bool(launch.gpus and launch.gpus.sleeps)
        else:
            weights = ServerWeights(
                client, job.folder, cards[0], job.start, job.spec.adapters, takes_adapters=True
            )
            weights.take_over(cards[1:])
            if isinstance(job.spec.base, str) and split_revision(job.spec.base)[0] == weights.root:
                weights.root = _with_revision(job.spec.base)
            sleeps = not job.overlaps and _shares_our_gpu(client, job.start.model.placement.device)
        context = min(job.start.model.tokenizer.context, cards[0].get("max_model_len") or job.max_tokens)
        session = Session(client, weights, job.prompts, context, sleeps)
        if not is_ours:
            if is_rank0:
                stack.callback(_leave_as_found, client, session, weights)
            session.is_asleep = _is_asleep(client)
            if job.trained and not is_plain_lora(job.trained):
                weights.require_reloads("This run trains more than an adapter that vLLM takes.")
        session.serve(job.start)
        session.sleep()
        yield session, weights


def _started(job: ServerJob, stack: ExitStack) -> tuple[str, Launch]:
    model, spec = job.start.model, job.spec
    place = spec.base
    if spec.adapters or not isinstance(place, str):
        place = str(job.folder / "start")
        write_weights(Path(place), job.start)
    rank = 0
    if job.trained and job.trained.adapted and is_plain_lora(job.trained):
        rank = job.trained.adapted.active_peft_config.r
    # On a GPU, vLLM's LoRA kernels take only 16 bits.
    if rank > LORA_RANKS[-1] or (model.placement.is_float32 and torch.cuda.is_available()):
        rank = 0
    heads = getattr(spec.config.get_text_config(), "num_attention_heads", 1)
    launch = Launch(
        place,
        model.placement.dtype,
        min(max(job.max_tokens + PROBE_TOKENS, job.episode_tokens), model.tokenizer.context),
        rank,
        spec.trust_remote_code,
        share_gpus(model.placement.device, heads, job.reserved, job.overlaps),
    )

    def start(launch: Launch) -> tuple[str, Launch]:
        try:
            return stack.enter_context(running_vllm(launch, job.log, job.timeout)), launch
        except NoLoRASupport:
            if not launch.lora_rank:
                raise
        note("vLLM has no adapters for this architecture, so whole weights are sent to it.")
        return start(replace(launch, lora_rank=0))

    return run_on_rank0(lambda: start(launch))


def _with_revision(place: str) -> str:
    """A weight reload takes no revision, but it takes the folder that the hub's files are cached in."""
    config = stored_file(place, "config.json") if split_revision(place)[1] else None
    return str(config.parent) if config else place


@rank0_only
def _model_cards(client: Client, job: ServerJob) -> list[dict[str, Any]]:
    """The base model's, then those of the adapters."""
    try:
        cards = client.get("/v1/models")["data"]
        limit, _ = int(cards[0].get("max_model_len") or job.max_tokens), [card["id"] for card in cards]
    except (Refusal, LookupError, TypeError, ValueError, AttributeError) as error:
        said = str(error) if isinstance(error, Refusal) else f"{client.name} lists no model ({brief(error)})."
        raise InputError(f"{said} Give --sampler a vLLM's address, such as http://localhost:8000.") from None
    if limit < job.max_tokens:
        raise InputError(
            f"{client.name} takes {limit} tokens, and the longest prompt with its reply has "
            f"{job.max_tokens}. Raise its --max-model-len, or lower --max-new-tokens."
        )
    return cards


@rank0_only
def _is_asleep(client: Client) -> bool:
    try:
        answer = client.get("/is_sleeping")
    except Refusal:
        return False
    return isinstance(answer, dict) and bool(answer.get("is_sleeping"))


@rank0_only
def _shares_our_gpu(client: Client, device: torch.device) -> bool:
    """Whether sleep frees memory on our GPU. It is tried only if another process holds much of that."""
    if device.type != "cuda" or not client.is_local:
        return False
    if _is_asleep(client):
        return True
    free, total = torch.cuda.mem_get_info(device)
    if total - free - torch.cuda.memory_reserved(device) < _ANOTHER_MODEL:
        return False
    try:
        client.post("/sleep?level=1", extra_seconds=client.timeout)
        return torch.cuda.mem_get_info(device)[0] - free > _ANOTHER_MODEL / 2
    except Refusal:
        return False
    finally:
        if _is_asleep(client):
            client.post("/wake_up", extra_seconds=client.timeout)


def _leave_as_found(client: Client, session: Session, weights: ServerWeights) -> None:
    """Alone, since after a failure the other processes may be gone. It never hides the run's own error."""
    client.cancel()
    with use_world():
        try:
            if not client.is_lost:
                session.wake()
                weights.restore()
        except KleashError as error:
            warn(str(error))
        if weights.is_changed:
            warn(f"{client.name} may still hold this run's weights. Restart it before any other use.")
