"""A stand-in for vLLM on loopback: its routes, flags and quirks, over a tiny model and plain transformers.

As a script it is the `vllm` command: fake_vllm.py serve MODEL [FLAG...]
"""

import argparse
import copy
import json
import os
import sys
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

FOR_TRAINING = ("--enable-lora", "--logprobs-mode", "processed_logprobs", "--dtype", "float32")
ENVIRONMENT = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_SERVER_DEV_MODE": "1"}
_DEV_ROUTES = ("/collective_rpc", "/reset_prefix_cache", "/sleep", "/wake_up", "/is_sleeping")


def parse(arguments):
    parser = argparse.ArgumentParser(prog="vllm", allow_abbrev=False)
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model")
    parser.add_argument("--host", choices=["127.0.0.1"], default="127.0.0.1")
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="bfloat16")
    parser.add_argument("--max-model-len", type=int, default=128)
    parser.add_argument(
        "--max-lora-rank", type=int, choices=[1, 8, 16, 32, 64, 128, 256, 320, 512], default=16
    )
    parser.add_argument("--logprobs-mode", default="raw_logprobs")
    for flag in ("--enable-lora", "--enable-sleep-mode", "--trust-remote-code"):
        parser.add_argument(flag, action="store_true")
    for flag in ("--max-loras", "--generation-config", "--gpu-memory-utilization", "--tensor-parallel-size"):
        parser.add_argument(flag)
    return parser.parse_args(list(map(str, arguments)))


class Failure(Exception):
    """Its arguments are a status and a message."""


class FakeVLLM(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, arguments, environment):
        self.flags, self.environment = parse(arguments), environment
        self.base = self._read(self.flags.model)
        if self.flags.enable_lora and self.base.config.model_type == "gpt2":
            raise ValueError("GPT2LMHeadModel does not support LoRA yet.")
        self.tokenizer = AutoTokenizer.from_pretrained(self.flags.model)
        self.adapters, self.is_asleep, self.tokens = {}, False, 0
        self._cached = None
        """The weights from before a reload, which the prefix cache keeps in effect until it is reset."""
        self.calls, self.counts = [], Counter()
        self.before = lambda route, body: None
        """A test's hook. What it returns, unless that is None, is the answer."""
        self.ended = threading.Event()
        self._lock = threading.Lock()
        super().__init__((self.flags.host, self.flags.port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"

    def _read(self, folder):
        return AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, self.flags.dtype))

    def bodies(self, route):
        return [body for called, body in self.calls if called == route]

    def answer(self, route, body):
        self.calls.append((route, body))
        self.counts[route] += 1
        if (answer := self.before(route, body)) is not None:
            return answer
        is_hidden = (route in _DEV_ROUTES and not self.environment.get("VLLM_SERVER_DEV_MODE")) or (
            "lora" in route and not self.environment.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING")
        )
        if is_hidden or not (method := getattr(self, f"route_{route.rpartition('/')[2]}", None)):
            raise Failure(404, "Not Found")
        if body is None:
            return method()
        with self._lock, torch.no_grad():
            return method(**body)

    def route_health(self):
        return ""

    def route_metrics(self):
        return f'vllm:generation_tokens_total{{engine="0"}} {self.tokens}.0\n'

    def route_models(self):
        base = {"id": self.flags.model, "root": self.flags.model, "max_model_len": self.flags.max_model_len}
        return {"data": [base, *({"id": name, "root": path} for name, (path, _) in self.adapters.items())]}

    def route_is_sleeping(self):
        return {"is_sleeping": self.is_asleep}

    def route_sleep(self):
        self.is_asleep = True

    def route_wake_up(self):
        self.is_asleep = False

    def route_load_lora_adapter(self, lora_name, lora_path):
        self._require_awake()
        if lora_name in self.adapters:
            raise Failure(400, f"The lora adapter '{lora_name}' has already been loaded.")
        if not self.flags.enable_lora:
            raise Failure(500, "LoRA is not enabled.")
        config = json.loads(Path(lora_path, "adapter_config.json").read_bytes())
        weights = load_file(Path(lora_path, "adapter_model.safetensors"))
        if config["r"] > self.flags.max_lora_rank:
            raise Failure(500, f"LoRA rank {config['r']} is greater than max_lora_rank.")
        if config["use_dora"] or config["modules_to_save"] or any(".lora_" not in key for key in weights):
            raise Failure(500, "vLLM does not support this adapter.")
        model = copy.deepcopy(self.base).float()
        for key in (key for key in weights if key.endswith(".lora_A.weight")):
            update = (
                weights[key.replace("lora_A", "lora_B")] @ weights[key] * config["lora_alpha"] / config["r"]
            )
            layer = key.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
            model.get_submodule(layer).weight += update
        self.adapters[lora_name] = lora_path, model.to(self.base.dtype)
        return f"Success: LoRA adapter '{lora_name}' added successfully."

    def route_unload_lora_adapter(self, lora_name):
        if not self.adapters.pop(lora_name, None):
            raise Failure(404, f"The lora adapter '{lora_name}' cannot be found.")

    def route_collective_rpc(self, method, kwargs):
        self._require_awake()
        assert method == "reload_weights"
        new = self._read(kwargs["weights_path"])
        if new.config.tie_word_embeddings:  # As on a CPU, the output layer changes only if the file names it.
            stored = load_file(Path(kwargs["weights_path"], "model.safetensors"))
            output = stored.get("lm_head.weight", self.base.lm_head.weight).to(new.dtype)
            new.lm_head.weight = torch.nn.Parameter(output.clone())
        self._cached, self.base = self._cached or self.base, new

    def route_reset_prefix_cache(self):
        self._cached = None
        return {"success": True}

    def _require_awake(self):
        if self.is_asleep:
            raise Failure(500, "The engine is asleep.")

    def route_completions(self, model, prompt, n=1, seed=None, **fields):
        self._require_awake()
        if model not in (self.flags.model, *self.adapters):
            raise Failure(404, f"The model `{model}` does not exist.")
        # As a generation config would, this makes a field that is left out change the result.
        asked = {"max_tokens": 16, "temperature": 0.6, "top_k": 2, "stop": [], "stop_token_ids": [], **fields}
        if len(asked["stop"]) > 4 or len(asked.get("logit_bias") or ()) > 1024:
            raise Failure(400, "Too many stop strings or biased tokens.")
        if asked["temperature"] > 2 or (asked["temperature"] == 0 and n > 1):
            raise Failure(400, "temperature must be in [0, 2], and n must be 1 when it is 0.")
        if max(map(len, prompt)) + asked["max_tokens"] > self.flags.max_model_len:
            raise Failure(400, f"This model's maximum context length is {self.flags.max_model_len} tokens.")
        network = self.adapters[model][1] if model in self.adapters else self._cached or self.base
        seeds = [None if seed is None else seed + index for index in range(n)]  # The same for each prompt.
        return {"choices": [choice for ids in prompt for choice in self._sample(network, ids, seeds, asked)]}

    def _sample(self, network, prompt, seeds, asked):
        shape = asked["max_tokens"], network.config.vocab_size
        noise = torch.from_numpy(np.stack([np.random.default_rng(seed).gumbel(size=shape) for seed in seeds]))
        ids, logprobs = torch.tensor([prompt] * len(seeds)), []
        for position in range(asked["max_tokens"]):
            raw = network(ids, use_cache=False).logits[:, -1].float()
            logits = raw.clone()
            for token, bias in (asked.get("logit_bias") or {}).items():
                logits[:, int(token)] += bias
            logits /= asked["temperature"] or 1
            if asked["top_k"] > 0:
                logits[logits < logits.topk(asked["top_k"]).values[:, -1:]] = -torch.inf
            tokens = (logits + noise[:, position] * (asked["temperature"] > 0)).argmax(-1, keepdim=True)
            reported = logits if self.flags.logprobs_mode == "processed_logprobs" else raw
            logprobs.append(reported.log_softmax(-1).gather(1, tokens))
            ids = torch.cat([ids, tokens], dim=1)
            self.tokens += len(seeds)
        for tokens, values in zip(
            ids[:, len(prompt) :].tolist(), torch.cat(logprobs, 1).tolist(), strict=True
        ):
            end = next((end for end in range(1, len(tokens) + 1) if self._stops(tokens[:end], asked)), None)
            yield {
                "token_ids": tokens[:end] if asked.get("return_token_ids") else None,
                "logprobs": None if asked.get("logprobs") is None else {"token_logprobs": values[:end]},
                "finish_reason": "stop" if end else "length",
            }

    def _stops(self, tokens, asked):
        if tokens[-1] in asked["stop_token_ids"]:
            return True
        if tokens[-1] == self.tokenizer.eos_token_id and not asked.get("ignore_eos"):
            return True
        return any(text in self.tokenizer.decode(tokens) for text in asked["stop"])


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        route, key = urlsplit(self.path).path, self.server.environment.get("VLLM_API_KEY")
        try:
            if key and route.startswith("/v1") and self.headers["Authorization"] != f"Bearer {key}":
                raise Failure(401, "Unauthorized")
            status, answer = 200, self.server.answer(route, json.loads(sent) if sent else None)
        except ConnectionError:  # From a test's hook: the process has died.
            return
        except Exception as error:
            status, message = error.args if isinstance(error, Failure) else (500, repr(error))
            answer = {"error": {"message": message}}
        content = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serving(*arguments, environment=ENVIRONMENT):
    """A server in this process. `arguments` are those of `vllm serve`."""
    with FakeVLLM(["serve", *arguments], environment) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.ended.set()
            server.shutdown()


def install(folder, script=__file__):
    """Make a Python script the `vllm` command, and return a PATH that has it."""
    command = Path(folder, "bin", "vllm")
    command.parent.mkdir(exist_ok=True)
    command.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{script}" "$@"\n', encoding="utf-8")
    command.chmod(0o755)
    return f"{command.parent}{os.pathsep}{os.environ['PATH']}"


if __name__ == "__main__":
    assert "RANK" not in os.environ, "vLLM would try to join the launcher's process group"
    torch.set_num_threads(1)
    print(f"pid {os.getpid()}", flush=True)
    FakeVLLM(sys.argv[1:], os.environ).serve_forever()
