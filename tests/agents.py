"""Tiny agents: a random model whose vocabulary has whole tool calls, and a sampler that follows a script."""

from contextlib import nullcontext

import tiny
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from kleash.rollouts.trajectory import Completion

ADD = '<tool_call>{"name":"add","arguments":{"a":1,"b":2}}</tool_call>'
BAD_CALL = '<tool_call>{"name":"add","arguments":{"a":1}}</tool_call>'
VOCABULARY = [
    "<end>",
    "?",
    *tiny.WORDS,
    "3",
    "user",
    "assistant",
    "tool",
    "<think>",
    "</think>",
    ADD,
    BAD_CALL,
]

_TOOLS = "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
_CALLS = "{% for call in turn.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call> {% endfor %}"
_TURNS = (
    _TOOLS + "{% for turn in messages %}{{ turn.role }} CONTENT " + _CALLS + "<end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
KEEPS_HISTORY = _TURNS.replace("CONTENT", "{{ turn.content }}")
# As Qwen3's does, it drops the thinking of every turn but the last, and gives that one a block in any case.
REWRITES_HISTORY = _TURNS.replace(
    "CONTENT",
    "{% if turn.role == 'assistant' and loop.last %}<think> {{ turn.reasoning_content }} </think> {% endif %}"
    "{{ turn.content.split('</think>')[-1] }}",
)


def model(template=KEEPS_HISTORY, architecture="llama", **settings):
    """A (model, tokenizer) pair that ends its turn, or calls a tool, every few tokens."""
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(VOCABULARY)}, "?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
    tokenizer.chat_template = template
    network, _ = tiny.language_model(architecture, tokenizer, **settings)
    # A constant feature, which the end token's logit follows.
    network.get_input_embeddings().weight.data[:, 0] = 0.4
    network.get_output_embeddings().weight.data[:, 0] = 0.0
    network.get_output_embeddings().weight.data[0, 0] = 1.0
    return network, tokenizer


def ids(text):
    return tuple(VOCABULARY.index(word) if word in VOCABULARY else 1 for word in text.split())


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


class Quiz:
    """It asks twice more, and pays for each "a" that the model wrote."""

    def reset(self, prompt, **row):
        self.asked = self.score = 0
        return " f"

    def respond(self, messages):
        self.score = sum(one["content"].split().count("a") for one in messages if one["role"] == "assistant")
        self.asked += 1
        return "e d"[: 2 * self.asked - 1] if self.asked <= 2 else None

    def get_reward(self):
        return self.score


class Script:
    """A sampler that writes these turns, in every episode. A turn with no stop token is cut off."""

    def __init__(self, tokenizer, turns):
        self.turns = [tokenizer.ids(turn) if isinstance(turn, str) else turn for turn in turns]
        self.stop_ids, self.requests = tokenizer.stop_ids, []

    def sync_weights(self, step):
        pass

    def keeping_histories(self):
        return nullcontext()

    def generate(self, requests):
        written = self.turns[min(len(self.requests), len(self.turns) - 1)]
        self.requests.append(requests)
        turns = [written[: request.max_new_tokens] for request in requests]
        reasons = ["stop token" if turn[-1] in self.stop_ids else "length" for turn in turns]
        return [
            Completion(turn, (0.0,) * len(turn), why, 0) for turn, why in zip(turns, reasons, strict=True)
        ]

    def take_hidden_states(self):
        return None
