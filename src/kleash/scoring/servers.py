"""A reward server in OpenRLHF's format."""

from collections.abc import Sequence
from typing import Any

from kleash.data.records import Reply
from kleash.runs.files import as_plain
from kleash.runs.folder import digest
from kleash.scoring.formats import Formatting, Queries, label
from kleash.scoring.http import Server, ServerError
from kleash.scoring.scorer import ScoringContext, describe_reply


class ServerScorer:
    """Sends one reply in each request, which is all that some of these servers take."""

    may_change_on_resume = True
    uses_format = True

    def __init__(self, url: str, timeout: float, formatting: Formatting) -> None:
        self._server = Server(url, timeout, "KLEASH_REWARD_API_KEY")
        self._queries = Queries(self._server.name, formatting)
        self.name = self.version = self.fingerprint = self._server.name
        self.identity = f"server {digest([url])}"

    def choose_format(self, replies: Sequence[Reply]) -> None:
        self._queries.announce(replies[0])

    def score(self, replies: Sequence[Reply], context: ScoringContext) -> Sequence[Any]:
        return self._server.each(self._ask, [(reply, self._request(reply)) for reply in replies])

    def _request(self, reply: Reply) -> dict[str, Any]:
        prompt, query = self._queries.texts(reply)
        return as_plain({"query": [query], "prompts": [prompt], "labels": [label(reply.prompt)]})

    def _ask(self, job: tuple[Reply, dict[str, Any]]) -> Any:
        reply, request = job
        try:
            return self._server.post(request, _one_reward)
        except ServerError as error:
            raise ServerError(f"Scoring {describe_reply(reply)} failed: {error}") from None


def _one_reward(answer: Any) -> Any:
    if not isinstance(answer, dict) or "rewards" not in answer:
        raise ValueError('it has no "rewards"')
    rewards = answer["rewards"] if isinstance(answer["rewards"], list) else [answer["rewards"]]
    if len(rewards) != 1:
        raise ValueError(f"{len(rewards)} rewards for 1 reply")
    if rewards[0] is None:
        raise ValueError("the reward is null")
    return rewards[0]
