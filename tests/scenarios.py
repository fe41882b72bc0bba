"""Jobs that tests run both alone and under torchrun, which starts this file: FOLDER JOB...

A job is NAME:PARALLEL, or NAME:PARALLEL:RUN to go on with another job's run.
"""

import json
import os
import signal
import sys
from pathlib import Path
from unittest.mock import patch

import agents
import architectures
import enumerable
import tiny
import torch
from enumerable import distance, log_probabilities, order_reward, table
from peft import LoraConfig, get_peft_model
from torch.distributed.fsdp._fully_shard import _fsdp_param_group

import kleash
from kleash.devices import fsdp
from kleash.devices.launch import distributed
from kleash.evaluation import evaluator
from kleash.models import shards
from kleash.models.loader import PolicyLoader
from kleash.models.trainable import with_whole_models
from kleash.settings.supervised import SFTSettings
from kleash.supervised.loop import mean_losses
from kleash.supervised.sft import SFTLoss
from kleash.tokenization.sequences import Example
from kleash.training.optimizer import Optimizer

RANK = int(os.environ.get("RANK", "0"))
FOUR_PROMPTS = ["a b", "c d", "e f", "b a"]
UNEVEN = [" ".join((tiny.WORDS * 3)[start : start + 1 + 2 * start]) for start in range(6)] + tiny.prompts()
PAIRS = [
    {"prompt": prompt, "chosen": " a b c"[: 2 + 2 * (i % 3)], "rejected": " f e"}
    for i, prompt in enumerate(UNEVEN)
]
SUPERVISED = {"batch_size": 11, "micro_batch_tokens": 24, "checkpoint_every": 100}


def ppo(out, **settings):
    """Seven replies of unlike lengths, in minibatches of 4 and 3 and in several micro-batches."""
    defaults = {
        "policy": tiny.language_model(),
        "prompts": UNEVEN,
        "reward": order_reward,
        "steps": 2,
        "batch_size": 7,
        "micro_batch_tokens": 16,
        "max_new_tokens": 6,
        "eval_size": 3,
        "eval_every": 100,
        "checkpoint_every": 100,
    }
    return kleash.ppo(out=out, **{**defaults, **settings})


def lora_with_models_for_critic_and_reward(out, **settings):
    reward = tiny.classifier("llama", tiny.word_tokenizer(), seed=1)
    policy = tiny.language_model("gpt2")
    # No room to gather the policy: each token is a sharded pass, and replies end at different times.
    with patch.object(fsdp, "free_memory", lambda device: 0):
        ppo(out, policy=policy, reward=reward, lora_rank=2, critic="separate", max_kl=50, **settings)


def lora_on_experts_and_added_tokens_beside_a_tower(out, **settings):
    network, tokenizer = architectures.build("Qwen3-VL MoE", tiny.word_tokenizer())
    tokenizer.add_tokens(["<keep>"])
    network.resize_token_embeddings(len(tokenizer))
    ppo(
        out,
        policy=(network, tokenizer),
        reward=lambda completions: list(map(len, completions)),
        lora_rank=2,
        **settings,
    )


def own_adapter(out, **settings):
    network, tokenizer = tiny.language_model()
    config = LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    ppo(out, policy=(get_peft_model(network, config), tokenizer), train_adapter=True, **settings)


def with_sft_data(out, **settings):
    ppo(out, sft_data=PAIRS, critic="separate", **{"micro_batch_tokens": 40, **settings})


def one_group_for_two_processes(out, **settings):
    def reward(prompts, completions, log_metric):
        log_metric("group", len(prompts) if len(set(prompts)) == 1 else 0)
        return order_reward(prompts, completions)

    ppo(out, reward=reward, advantage="grpo", batch_size=4, minibatches=4, epochs=1, **settings)


def own_advantage_and_callback(out, **settings):
    """Both would answer otherwise on the second process, which must follow the first."""

    def advantage(rewards):
        return (rewards - rewards.mean()) * (1 - 2 * RANK)

    def ends(record):
        return record.step == 2 - RANK and len(record.rollouts) == 6

    ppo(out, advantage=advantage, callbacks=[ends], batch_size=6, steps=4, rollouts_mb=0.002, **settings)


def callback_fails(out, **settings):
    ppo(out, callbacks=[lambda record: 1 / 0], **settings)


def half_precision(out, **settings):
    ppo(out, steps=1, **{**settings, "dtype": "bfloat16"})


def half_precision_with_lora_and_layer_norms(out, **settings):
    half_precision(out, policy=tiny.language_model("gpt2"), lora_rank=2, **settings)


def exported_in_bfloat16(out, **settings):
    """Every parameter is trained, so each file's weights are gathered from both processes."""
    with patch.object(shards, "SHARD_BYTES", 20_000):
        ppo(out, steps=1, export_dtype="bfloat16", **settings)


def over_a_4_bit_base(out, **settings):
    ppo(out, steps=1, quantize="4bit", **settings)


def _reductions(out, **settings):
    """Counts the reduce-scatters of one optimizer step of several micro-batches."""
    with patch.object(_fsdp_param_group, "foreach_reduce", wraps=_fsdp_param_group.foreach_reduce) as reduce:
        kleash.sft(tiny.language_model(), PAIRS, out, batch_size=64, micro_batch_tokens=24, **settings)
    return {"reductions": reduce.call_count}


def room_for_gradients(out, **settings):
    return _reductions(out, **settings)


def no_room_for_gradients(out, **settings):
    with patch.object(fsdp, "free_memory", lambda device: 0):
        return _reductions(out, **settings)


def idle_parts_in_bfloat16(out, **settings):
    """Blocks that text skips, and a parameter that is never used. Afterwards the model is reset."""
    network, tokenizer = architectures.build("Llama 3.2 Vision", tiny.word_tokenizer())
    network.model.language_model.layers[0].unused = torch.nn.Parameter(torch.ones(4))

    @distributed
    def work(chosen):
        policies = PolicyLoader.find(chosen.policy, chosen).load_trainable(chosen, samples=False)
        items = [[Example.of((1 + index, 2), (3, 4))] for index in range(4)]
        mean_losses(SFTLoss(policies.policy), items, backward=True)
        with torch.no_grad():
            for weight in policies.trainable.parameters.values():
                if weight.grad is not None:
                    weight.sub_(weight.grad)
        changed = [with_whole_models([policies.trainable], lambda whole: differs(whole.network))]
        policies.trainable.reset_to_base(policies.start.network)
        return {
            "changed": [
                *changed,
                with_whole_models([policies.trainable], lambda whole: differs(whole.network)),
            ]
        }

    def differs(other):
        return not all(map(torch.equal, network.parameters(), other.parameters()))

    chosen = {**settings, "dtype": "bfloat16", "micro_batch_tokens": 4, "lora_rank": 0}
    return work(SFTSettings((network, tokenizer), [], out, **chosen))


def rolled_back_to_the_start(out, **settings):
    ppo(out, max_kl=1e-7, steps=3, **settings)


def sft(out, **settings):
    policy = tiny.language_model("bloom")
    kleash.sft(policy, PAIRS, out, gradient_checkpointing=True, **SUPERVISED, **settings)


def reward(out, **settings):
    kleash.reward(tiny.classifier("bert"), PAIRS, out, **SUPERVISED, **settings)


def ensemble(out, **settings):
    kleash.reward(tiny.language_model(), PAIRS, out, members=2, lora_rank=2, **SUPERVISED, **settings)
    kleash.score(out, PAIRS, out / "rows.jsonl", **settings)


def dpo(out, **settings):
    reference = tiny.language_model(seed=1)
    kleash.dpo(
        tiny.language_model(), PAIRS, out, reference=reference, max_new_tokens=3, **SUPERVISED, **settings
    )


def episodes(out, **settings):
    """Processes take unlike numbers of turns, and an evaluation is sampled in batches but scored whole."""

    def reward(environments, log_extra):
        log_extra("asked", asked := [environment.asked for environment in environments])
        return asked

    acting = {"tools": [agents.add], "environment": agents.Quiz, "max_turns": 4, "max_new_tokens": 12}
    with patch.object(evaluator, "_BATCH_SIZE", 4):
        ppo(out, policy=agents.model(), reward=reward, **acting, **settings)


def environment_fails(out, **settings):
    class Failing:
        def reset(self):
            assert RANK == 0, "Not here"

    ppo(out, environment=Failing, **settings)


def generate(out, **settings):
    best = {"best_of": 3, "reward": order_reward, "max_new_tokens": 5}
    kleash.generate(tiny.language_model(), UNEVEN[:7], out / "rows.jsonl", **best, **settings)


def optimum(out, beta=1.0, steps=100, **settings):
    policy = tiny.language_model(initializer_range=0.02)
    plain = {
        "normalize_reward": False,
        "unfinished_penalty": 0,
        "micro_batch_tokens": 512,
        "max_new_tokens": 4,
    }
    sizes = {"steps": steps, "batch_size": 128, "lr": 1e-3}
    return ppo(out, policy=policy, prompts=FOUR_PROMPTS, beta=beta, **plain, **sizes, **settings)


def distances(model, beta):
    """From the best policy for `optimum`'s task: the reference's, and this model's."""
    reference = log_probabilities(tiny.language_model(initializer_range=0.02)[0], FOUR_PROMPTS)
    best = enumerable.optimum(reference, table(order_reward, FOUR_PROMPTS), beta)
    return distance(reference, best), distance(log_probabilities(model, FOUR_PROMPTS), best)


def stopping(out, how=None, **settings):
    """Four steps, of which the third goes wrong on the second process alone."""

    def reward(prompts, completions, trainer_state):
        if how and RANK == 1 and trainer_state.global_step == 2:
            how()
        return order_reward(prompts, completions)

    return ppo(out, reward=reward, steps=4, **settings)


def reward_fails(out, **settings):
    stopping(out, lambda: 1 / 0, **settings)


def interrupted(out, **settings):
    stopping(out, lambda: signal.raise_signal(signal.SIGTERM), **settings)


def resumed(out, **settings):
    stopping(out, **settings)


def adapters_on_vllm(out, **settings):
    ppo(out, sampler="vllm", lora_rank=2, max_staleness=1, steps=3, lr=1e-2, **settings)


def weights_on_vllm(out, **settings):
    ppo(out, sampler="vllm", reference=tiny.language_model(seed=1), **settings)


def episodes_on_vllm(out, **settings):
    episodes(out, sampler="vllm", **settings)


def generate_on_vllm(out, **settings):
    generate(out, sampler="vllm", **settings)


def vllm_dies(out, **settings):
    def kill():
        os.kill(
            int((out / "vllm.log").read_text(encoding="utf-8").split("pid ")[1].split()[0]), signal.SIGKILL
        )

    stopping(out, kill, sampler="vllm", **settings)


def other_data(out, **settings):
    ppo(out, prompts=UNEVEN[RANK:], **settings)


def optimum_of_a_loose_leash(out, **settings):
    optimum(out, 0.3, 300, **settings)


def other_rows(out, **settings):
    kleash.score(lambda completions: [0] * len(completions), PAIRS[RANK:], out / "rows.jsonl", **settings)


def out_is_a_file(out, **settings):
    ppo(Path(__file__), **settings)


def reward_that_calls_kleash(out, **settings):
    def reward(prompts, completions, log_metric):
        log_metric("letters", sum(map(len, completions)) / len(completions))
        rows = [{"prompt": p, "completion": c + " a"} for p, c in zip(prompts, completions, strict=True)]
        path = kleash.score(order_reward, rows, out.parent / f"inner-{RANK}.jsonl").out
        return [json.loads(line)["score"] for line in path.read_text(encoding="utf-8").splitlines()]

    ppo(out, reward=reward, steps=1, **settings)


def _held_by(optimizer, held):
    """Bytes on this process, of the trained weights and of Adam's moments."""
    weights = optimizer.adam.param_groups[0]["params"]
    moments = [optimizer.adam.state[w][kind] for w in weights for kind in ("exp_avg", "exp_avg_sq")]
    for name, tensors in (("weights", weights), ("moments", moments)):
        local = (t.to_local() if hasattr(t, "to_local") else t for t in tensors)
        held[name] = sum(tensor.untyped_storage().nbytes() for tensor in local)


def run(name, out, **settings):
    """What happened on this process."""
    outcome = {}
    step = Optimizer.step

    def measured(optimizer):
        norm = step(optimizer)
        if name == "ppo":
            _held_by(optimizer, outcome)
        return norm

    with patch.object(Optimizer, "step", measured), patch("kleash.evaluation.conclusion.write_run_page"):
        try:
            counts = globals()[name](out, dtype="float32", **settings)
            outcome |= counts if isinstance(counts, dict) else {}
        except (kleash.KleashError, KeyboardInterrupt, ZeroDivisionError) as error:
            outcome["error"] = f"{type(error).__name__}: {error}"
    return outcome


if __name__ == "__main__":
    torch.set_num_threads(1)
    folder, *jobs = sys.argv[1:]
    for job in jobs:
        name, parallel, *earlier = job.split(":")
        outcome = run(name, Path(folder, *earlier or [f"{name}-{parallel}"]), parallel=parallel)
        Path(folder, f"{name}-{parallel}-{RANK}.json").write_text(json.dumps(outcome), encoding="utf-8")
