"""No process holds the whole of a sharded model. torchrun starts this file: MODEL OUT."""

import sys
from pathlib import Path

import pytest
import tiny
from launching import ended, free_port, torchrun
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import kleash

ROWS = [{"prompt": "a b", "completion": " c"}, {"prompt": "c d", "completion": " e"}]


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="mapped files are given back only on Linux")
@pytest.mark.parametrize("start", ["base", "adapter"])
def test_loading_training_and_exporting_take_less_than_the_whole_model(tmp_path, start):
    """The base is stored in the compute dtype, and the adapter's in bf16, to be cast and merged."""
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 32}
    network, tokenizer = tiny.language_model(**sizes, initializer_range=0.02)
    whole = 4 * network.num_parameters()
    base = tiny.save((network if start == "base" else network.bfloat16(), tokenizer), tmp_path / "base")
    config = LoraConfig(r=2, target_modules="all-linear")
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(tmp_path / "adapter")
    del network
    job = torchrun(
        free_port(), "--nproc-per-node", 2, __file__, tmp_path / start, tmp_path / "run",
        PYTHONPATH=":".join(filter(None, sys.path)), CUDA_VISIBLE_DEVICES="",
    )  # fmt: skip
    code, output, log = ended(job)
    assert code == 0, log[-4000:]
    shares = [int(line) / whole for line in output.split()]
    print(f"Of {whole / 1e9:.2f} GB, the processes took {shares}")
    assert len(shares) == 2
    assert all(0.4 < share < 0.9 for share in shares)


def _peak():
    status = Path("/proc/self/status").read_text(encoding="ascii")
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


if __name__ == "__main__":
    model, out = sys.argv[1:]
    settings = {"lora_rank": 2, "parallel": "fsdp"}
    kleash.sft(tiny.language_model(), ROWS, f"{out}-warm-up", **settings)
    before = _peak()
    kleash.sft(model, ROWS, out, **settings)
    print(f" {_peak() - before} ")
