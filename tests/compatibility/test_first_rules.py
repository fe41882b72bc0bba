"""A run whose record names no rules keeps reading its data, and building its text, as it began to."""

import json
import shutil
from unittest.mock import patch

import tiny
import torch
from outputs import weights

import kleash
from kleash.runs.folder import Conventions, Rules, Run

CHATS = [
    {
        "messages": [
            {"role": "user", "content": f"Proč {prompt}"},
            {"role": "assistant", "content": "the film<|end|>", "loss": False},
            {"role": "user", "content": "ab"},
            {"role": "assistant", "content": "cd", "reasoning": "was good"},
        ]
    }
    for prompt in tiny.prompts()[:8]
]


def test_it_resumes_on_the_tokens_that_it_began_with(tmp_path, no_report):
    data = tmp_path / "chats.jsonl"
    data.write_text("\n".join(json.dumps(row, ensure_ascii=False) for row in CHATS), encoding="cp1250")
    policy = tiny.language_model(tokenizer=tiny.text_tokenizer(tiny.CHAT_TEMPLATE))

    def sft(name):
        return weights(kleash.sft(policy, data, tmp_path / name, batch_size=4, checkpoint_every=1).out)

    with patch.object(Run, "conventions", Conventions(Rules.FIRST)):
        unbroken = sft("old")
    record = json.loads((tmp_path / "old" / "run.json").read_bytes())
    for key in ("rules", "started", "checksums"):
        del record[key]
    (tmp_path / "old" / "run.json").write_text(json.dumps(record), encoding="utf-8")
    (tmp_path / "old" / "result.json").unlink()
    shutil.rmtree(tmp_path / "old" / "checkpoints" / "step-000002")
    assert torch.equal(sft("old"), unbroken)
    assert not torch.equal(sft("new"), unbroken)
