"""Tiny agents: a random model whose vocabulary has whole tool calls, and a sampler that follows a script."""

from contextlib import nullcontext
from types import SimpleNamespace

import tiny
import transformers
from tokenization.shapes import tokenizer_for
from tokenizers import Tokenizer, models, pre_tokenizers

from kleash.data.records import Prompt
from kleash.rollouts.environment import Environment
from kleash.rollouts.generator import RolloutGenerator
from kleash.rollouts.stopping import StopRule
from kleash.rollouts.trajectory import Completion
from kleash.settings.shared import Acting, Prompting
from kleash.tokenization.chat import ChatTokenizer
from kleash.tokenization.prompts import encode_prompt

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
JSON_CALL = "<tool_call>{{ call.function | tojson }}</tool_call>"
_CALLS = "{% for call in turn.tool_calls %}" + JSON_CALL + " {% endfor %}"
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
    """A sampler that writes these turns in every episode, and then repeats the last."""

    def __init__(self, tokenizer, turns, stop=()):
        self._turns = [tokenizer.ids(turn) if isinstance(turn, str) else turn for turn in turns]
        self._stop = StopRule(tokenizer, stop)

    def sync_weights(self, step):
        pass

    def keeping_histories(self):
        return nullcontext()

    def generate(self, requests):
        script = self._turns.pop(0) if len(self._turns) > 1 else self._turns[0]
        completions = []
        for request in requests:
            reason = self._stop.extend(request, written := [], script)
            completions.append(Completion(tuple(written), (0.0,) * len(written), reason or "length", 0))
        return completions

    def take_hidden_states(self):
        return None


def chat_tokenizer(template, context=4000, **prompting):
    """One token for each byte, and for each of the template's tags."""
    return ChatTokenizer(tokenizer_for(template), Prompting(**prompting), [], context)


def play(tokenizer, turns, prompts=("Query",), max_new_tokens=400, stop=(), **settings):
    """The trajectories of a scripted policy. A prompt is a string or a `Prompt`."""
    environment = Environment(Acting(**settings), tokenizer)
    (tasks,) = environment.tasks.from_rows([Prompt(one) if isinstance(one, str) else one for one in prompts])
    encoded = [encode_prompt(task, tokenizer, max_new_tokens) for task in tasks]
    policy = SimpleNamespace(tokenizer=tokenizer)
    return (
        RolloutGenerator(policy, stop, Script(tokenizer, turns, stop), None, environment)
        .sample(encoded, (0,))
        .trajectories
    )


def chatml(call=JSON_CALL):
    """A template with tools, which writes each call in the given syntax."""
    return (
        "{% if tools %}Tools: {{ tools | map(attribute='function.name') | join(' ') }}\n{% endif %}"
        "{% for turn in messages %}{{ '<|im_start|>' + turn.role + '\\n' + turn.content }}"
        "{% for call in turn.tool_calls %}" + call + "{% endfor %}{{ '<|im_end|>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    )
