"""One command's use of a server: which model it holds, whether that is true, and when it sleeps."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch

from kleash.errors import InputError, KleashError
from kleash.forward.lm_head import output_shape
from kleash.models.language_model import LanguageModel
from kleash.rollouts.server.check import Mismatch, PolicyCheck
from kleash.rollouts.server.client import Client
from kleash.rollouts.server.replies import Batch, Sampling
from kleash.rollouts.server.weights import START, ServerWeights, Version
from kleash.rollouts.stopping import StopRule
from kleash.rollouts.trajectory import Completion, Request
from kleash.terminal import warn
from kleash.tokenization.sequences import Tokens
from kleash.world import rank0_only, run_on_rank0, world

# In units of --server-timeout. vLLM compiles kernels at its first request, and at its first with an adapter.
_WARM_UP, _WARM_UP_CHECKS = 4, 2
# A mean difference in log-probability that float32 on both sides does not give.
_NOT_FLOAT32 = 1e-3


class Session:
    """Every process calls each method, but only rank 0 talks to the server."""

    def __init__(
        self, client: Client, weights: ServerWeights, prompts: Sequence[Tokens], context: int, sleeps: bool
    ) -> None:
        """The server is checked on some of `prompts`. One that `sleeps` has the GPU only to sample."""
        self._client, self._weights, self._sleeps = client, weights, sleeps
        self.context = context
        self._check = PolicyCheck(prompts, context)
        self._checks_passed = 0
        self._has_warned = False
        self._held: tuple[str, str] | None = None
        """The version's name, and the server's name for it."""
        self._running: list[Batch] = []
        self._stays_awake = False
        self.is_asleep = False

    def serve(self, version: Version) -> None:
        """Make the server hold this version, and check that it does."""
        if self._held and self._held[0] == version.name:
            return
        self._finish_running()
        self.wake()
        self._held = None
        name = self._weights.load(version)
        sampling = _sampling(version.model, name, 0, version.model.temperature, None)
        extra = _WARM_UP * self._client.timeout * (self._checks_passed < _WARM_UP_CHECKS)
        sampled = run_on_rank0(
            lambda: Batch(self._client, sampling, self._check.requests, extra).completions()
        )
        if mismatch := self._check.compare(version.model, version.name, sampled):
            raise self._explained(mismatch, version)
        self._warn_of_rounding(version.model)
        self._held = version.name, name
        self._checks_passed += 1

    def submit(
        self, requests: Sequence[Request], model: LanguageModel, step: int, temperature: float, stop: StopRule
    ) -> Callable[[], list[Completion]]:
        """Begin to sample every process's requests. The function that is returned waits for this one's."""
        assert self._held is not None
        sampling = _sampling(model, self._held[1], step, temperature, stop)
        self.wake()
        parts = world().all_gather(lambda: requests)
        first = sum(map(len, parts[: world().rank]))
        batch = None
        if world().is_rank0:
            batch = Batch(self._client, sampling, [request for part in parts for request in part])
            self._running.append(batch)

        def collect() -> list[Completion]:
            completions = run_on_rank0(lambda: batch.completions() if batch else [])
            self._running = [other for other in self._running if other is not batch]
            self.sleep()
            return completions[first : first + len(requests)]

        return collect

    @rank0_only
    def _finish_running(self) -> None:
        """A reply must not change weights half way."""
        for batch in self._running:
            batch.completions()

    @contextmanager
    def staying_awake(self) -> Iterator[None]:
        """Sleep would empty the server's prefix cache, from which later turns get their histories."""
        self._stays_awake = True
        try:
            yield
        finally:
            self._stays_awake = False
        self.sleep()

    def sleep(self) -> None:
        if self._sleeps and not (self.is_asleep or self._stays_awake):
            self.is_asleep = True
            # At level 1 the weights wait in the host's memory, so nothing need be read again.
            run_on_rank0(lambda: self._client.post("/sleep?level=1", extra_seconds=self._client.timeout))

    def wake(self) -> None:
        if self.is_asleep:
            world().all_gather(torch.cuda.empty_cache)
            run_on_rank0(lambda: self._client.post("/wake_up", extra_seconds=self._client.timeout))
            self.is_asleep = False

    def _warn_of_rounding(self, model: LanguageModel) -> None:
        if model.placement.is_float32 and self._check.gap > _NOT_FLOAT32 and not self._has_warned:
            self._has_warned = True
            warn(
                f"The server's log-probabilities differ from ours by {self._check.gap:.2g} on average, as "
                "they would if it ran in bfloat16. For an exact match, start it with --dtype float32."
            )

    def _explained(self, mismatch: Mismatch, version: Version) -> KleashError:
        server = self._client.name
        gap = f"differ from ours by {mismatch.gap:.2g} nats a token"
        if mismatch.cause == "temperature":
            return InputError(
                f"{server} gives log-probabilities that ignore --temperature: they {gap}. "
                "Start it with --logprobs-mode processed_logprobs."
            )
        if version.name == START and not self._checks_passed:
            return InputError(
                f"{server} holds another base model than --policy: it serves {self._weights.root}, whose "
                f"log-probabilities {gap}. Start it on the policy's own weights, unquantized (for an adapter "
                "folder, on its base), or pass --sampler vllm."
            )
        is_adapter = self._weights.holds_adapter
        holds = mismatch.earlier and f"it still samples from {mismatch.earlier}"
        return KleashError(
            f"{server} has {'a stale adapter' if is_adapter else 'stale weights'}: it was sent "
            f"{version.name}, but {holds or 'it did not take that, or its base has been replaced'}. Its "
            f"log-probabilities {gap}. "
            + (
                "It must be one replica, with no data parallelism or load balancer. "
                if is_adapter
                else "Its --dtype must be ours, or it may round an update away. "
            )
            + "Restart it, then run the command again."
        )


def _sampling(
    model: LanguageModel, name: str, step: int, temperature: float, stop: StopRule | None
) -> Sampling:
    rows = output_shape(model.network)[0]
    return Sampling(name, step, temperature, stop, range(min(model.tokenizer.vocabulary, rows), rows))


class ServerSampler:
    """A `BackgroundSampler`. Log-probabilities are at the temperature that it samples at."""

    def __init__(
        self,
        session: Session,
        version_at: Callable[[int], Version],
        stop: StopRule,
        temperature: float,
    ) -> None:
        self._session, self._version_at = session, version_at
        self._stop, self._temperature = stop, temperature
        self._step = 0

    def sync_weights(self, step: int) -> None:
        self._step = step
        self._session.serve(self._version_at(step))

    def submit(self, requests: Sequence[Request]) -> Callable[[], list[Completion]]:
        model = self._version_at(self._step).model
        return self._session.submit(requests, model, self._step, self._temperature, self._stop)

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        return self.submit(requests)()

    def keeping_histories(self) -> AbstractContextManager[None]:
        return self._session.staying_awake()

    def take_hidden_states(self) -> None:
        return None
