"""A reward server in OpenRLHF's format."""

from collections.abc import Callable, Sequence
from typing import Any

from kleash.data.records import Prompt, Reply
from kleash.runs.files import as_plain
from kleash.runs.folder import digest
from kleash.scoring.http import Server, ServerError
from kleash.scoring.scorer import ScoringContext, describe_reply


class ServerScorer:
    """Sends one reply in each request, which is all that some of these servers take."""

    may_change_on_resume = True

    def __init__(self, url: str, timeout: float, chat_text: Callable[[Prompt], str]) -> None:
        self._server = Server(url, timeout, "KLEASH_REWARD_API_KEY")
        self._chat_text = chat_text
        self.name = self.version = self._server.name
        self.identity = f"server {digest([url])}"

    def score(self, replies: Sequence[Reply], context: ScoringContext) -> Sequence[Any]:
        return self._server.each(self._ask, [(reply, self._request(reply)) for reply in replies])

    def _request(self, reply: Reply) -> dict[str, Any]:
        prompt = reply.prompt
        text = prompt.content if isinstance(prompt.content, str) else self._chat_text(prompt)
        label = next(
            (prompt.columns[key] for key in ("label", "labels", "answer") if key in prompt.columns), ""
        )
        return as_plain({"query": [text + reply.text], "prompts": [text], "labels": [label]})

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
