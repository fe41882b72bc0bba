"""The shapes of popular chat templates, each cut down to how it treats turns and thinking."""

import re

import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

_ANSWER_ONLY = "turn.content.split('</think>')[-1].lstrip()"
_SPLIT = (
    "{% set thought = turn.reasoning_content or '' %}{% set answer = turn.content %}"
    "{% if not thought and '</think>' in answer %}"
    "{% set thought = answer.split('</think>')[0].split('<think>')[-1].strip() %}"
    "{% set answer = " + _ANSWER_ONLY + " %}{% endif %}"
)


def _chatml(assistant="{{ turn.content }}", opening="", other="{{ turn.content }}", first=""):
    return (
        first + "{% for turn in messages %}{{ '<|im_start|>' + turn.role + '\\n' }}"
        "{% if turn.role == 'assistant' %}" + assistant + "{% else %}" + other + "{% endif %}"
        "{{ '<|im_end|>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}" + opening + "{% endif %}"
    )


_OPEN = "{{ '<think>\\n' }}"
_EMPTY_BLOCK = "{{ '<think>\\n\\n</think>\\n\\n' }}"
_LAST_KEEPS_THINKING = (
    _SPLIT + "{% if loop.last %}{{ '<think>\\n' + thought + '\\n</think>\\n\\n' }}{% endif %}{{ answer }}"
)
_PARTS = "{% for part in turn.content %}{{ part.text }}{% endfor %}"

SHAPES = {
    # Qwen2.5, SmolLM2, Llama 3
    "no thinking": _chatml(),
    # Qwen3
    "thinks unless turned off": _chatml(
        _LAST_KEEPS_THINKING, "{% if enable_thinking is false %}" + _EMPTY_BLOCK + "{% endif %}"
    ),
    # Qwen3.5
    "opens or closes the block": _chatml(
        _LAST_KEEPS_THINKING,
        "{% if enable_thinking is false %}" + _EMPTY_BLOCK + "{% else %}" + _OPEN + "{% endif %}",
    ),
    # R1-Distill, QwQ
    "opens the block, and strips finished thinking": _chatml("{{ " + _ANSWER_ONLY + " }}", _OPEN),
    # OLMo 3 Think
    "opens the block, and copies finished turns": _chatml(opening="<think>"),
    # Nemotron 3
    "opens the block, and gives finished turns an empty one": _chatml(
        _SPLIT + "{{ '<think>\\n' + thought + '\\n</think>\\n' if thought else '<think></think>' }}"
        "{{ answer }}",
        _OPEN,
    ),
    # GLM
    "has no end token": (
        _chatml(_SPLIT + "<think>{{ thought }}</think>{{ answer }}", "<think>").replace("<|im_end|>", "")
    ),
    # Magistral
    "has other tags": (
        "{% for turn in messages %}{% if turn.role == 'assistant' %}"
        "{% if turn.reasoning %}[THINK]{{ turn.reasoning }}[/THINK]{% endif %}{{ turn.content + eos_token }}"
        "{% else %}[INST]{{ turn.content }}[/INST]{% endif %}{% endfor %}"
    ),
    # gpt-oss
    "thinks in a channel": (
        "{% for turn in messages %}{% if turn.role == 'assistant' %}{% if turn.thinking and loop.last %}"
        "<|start|>assistant<|channel|>analysis<|message|>{{ turn.thinking }}<|end|>{% endif %}"
        "<|start|>assistant<|channel|>final<|message|>{{ turn.content }}"
        "{{ '<|return|>' if loop.last and not add_generation_prompt else '<|end|>' }}"
        "{% else %}<|start|>{{ turn.role }}<|message|>{{ turn.content }}<|end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    ),
    # SmolVLM, Idefics
    "reads content in parts": _chatml(_PARTS, other=_PARTS),
    # Llama 3.2
    "prints the date": _chatml(first="Today is {{ strftime_now('%d %b %Y') }}."),
}

_TOKEN = (
    r"<[|｜][^\s<>'\"{}]+>|<[\w/]+[|｜]>|<(?:start|end)_of_\w+>|</?(?:think|assistant)>|\[/?(?:INST|THINK)\]"
)


def tokenizer_for(template):
    """One token for each byte, and one for each tag in the template."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", bos_token="<s>"
    )
    tags = sorted(set(re.findall(_TOKEN, template)))
    tokenizer.add_tokens([AddedToken(tag, special=True) for tag in tags])
    tokenizer.chat_template = template
    return tokenizer
