"""Two processes, with whole models or with shards, do what one process does."""

import json
import shutil

import opened
import pytest
import scenarios
from filelock import FileLock
from launching import assert_same_work, run_on_two_processes
from outputs import metrics
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

EQUAL_TO_ONE_PROCESS = [
    "ppo:ddp",
    "ppo:fsdp",
    "lora_with_models_for_critic_and_reward:fsdp",
    "lora_on_experts_and_added_tokens_beside_a_tower:fsdp",
    "own_adapter:fsdp",
    "with_sft_data:fsdp",
    "one_group_for_two_processes:ddp",
    "one_group_for_two_processes:fsdp",
    "own_advantage_and_callback:ddp",
    "rolled_back_to_the_start:fsdp",
    "reward_that_calls_kleash:ddp",
    "episodes:ddp",
    "episodes:fsdp",
    "sft:fsdp",
    "reward:ddp",
    "reward:fsdp",
    "ensemble:fsdp",
    "dpo:ddp",
    "dpo:fsdp",
    "generate:fsdp",
    "over_a_4_bit_base:ddp",
]
OTHERS = [
    "half_precision:fsdp",
    "half_precision_with_lora_and_layer_norms:fsdp",
    "exported_in_bfloat16:fsdp",
    "idle_parts_in_bfloat16:fsdp",
    "room_for_gradients:fsdp",
    "no_room_for_gradients:fsdp",
    "callback_fails:fsdp",
    "reward_fails:ddp",
    "resumed:fsdp:reward_fails-ddp",
    "reward_fails:fsdp",
    "resumed:fsdp:reward_fails-fsdp",
    "interrupted:fsdp",
    "environment_fails:ddp",
    "other_data:ddp",
    "other_rows:ddp",
    "out_is_a_file:ddp",
]


@pytest.fixture(scope="module")
def made(tmp_path_factory, worker_id):
    """One launch serves every test and every worker, since starting costs more than the jobs."""
    base = tmp_path_factory.getbasetemp()
    folder = (base if worker_id == "master" else base.parent) / "two-processes"
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            folder.mkdir()
            run_on_two_processes(folder, EQUAL_TO_ONE_PROCESS + OTHERS, CUDA_VISIBLE_DEVICES="")
    return folder


def outcomes(made, job):
    return [json.loads((made / f"{job}-{rank}.json").read_text(encoding="utf-8")) for rank in (0, 1)]


@pytest.mark.parametrize("job", EQUAL_TO_ONE_PROCESS)
def test_the_result_is_that_of_one_process(made, job, tmp_path):
    name, parallel = job.split(":")
    assert "error" not in scenarios.run(name, tmp_path / "alone")
    assert_same_work(made / f"{name}-{parallel}", tmp_path / "alone")
    if name != "generate":
        resolved = json.loads((made / f"{name}-{parallel}" / "run.json").read_bytes())["resolved"]
        assert (resolved["processes"], resolved["sharded"]) == (2, parallel == "fsdp")


@pytest.mark.parametrize("job", ["ppo", "lora_on_experts_and_added_tokens_beside_a_tower", "own_adapter"])
def test_a_sharded_checkpoint_is_a_model(made, job):
    run = made / f"{job}-fsdp"
    checkpoint, exported = (
        opened.language_model(run / part) for part in ("checkpoints/step-000002", "model")
    )
    assert_close(checkpoint.network.state_dict(), exported.network.state_dict())


def test_a_reward_function_sees_a_group_whole(made):
    assert [row["group"] for row in metrics(made / "one_group_for_two_processes-ddp")] == [4, 4]


def test_a_callback_that_fails_stops_both_processes_once_the_step_is_saved(made):
    assert all("ZeroDivisionError" in outcome["error"] for outcome in outcomes(made, "callback_fails-fsdp"))
    assert (made / "callback_fails-fsdp" / "checkpoints" / "step-000001" / "shards").is_dir()


def test_each_process_holds_half_of_the_sharded_weights_and_moments(made):
    for whole, sharded in zip(outcomes(made, "ppo-ddp"), outcomes(made, "ppo-fsdp"), strict=True):
        for kind in ("weights", "moments"):
            assert 0.49 < sharded[kind] / whole[kind] < 0.51


@pytest.mark.long
def test_the_known_optimum_is_reached(tmp_path):
    betas = {"optimum": 1.0, "optimum_of_a_loose_leash": 0.3}
    jobs = [(name, parallel) for name in betas for parallel in ("ddp", "fsdp")]
    run_on_two_processes(tmp_path, map(":".join, jobs), CUDA_VISIBLE_DEVICES="")
    for name, parallel in jobs:
        before, after = scenarios.distances(tmp_path / f"{name}-{parallel}" / "model", betas[name])
        print(f"beta {betas[name]}, {parallel}: from {before:.3f} to {after:.4f} nats")
        assert before > 0.15
        assert after < 0.02


def test_gradients_are_reduced_once_where_there_is_room(made):
    once, always = (outcomes(made, f"{job}_for_gradients-fsdp")[0] for job in ("room", "no_room"))
    assert once["reductions"] == 3  # Two blocks, and what lies outside them.
    assert always["reductions"] > 2 * once["reductions"]
    assert_same_work(made / "room_for_gradients-fsdp", made / "no_room_for_gradients-fsdp")


def test_idle_parameters_do_not_stop_a_pass_in_bf16_and_a_reset_is_exact(made, tmp_path):
    for outcome in (
        *outcomes(made, "idle_parts_in_bfloat16-fsdp"),
        scenarios.run("idle_parts_in_bfloat16", tmp_path),
    ):
        assert outcome == {"changed": [True, False]}


def test_shards_are_exported_file_by_file(made, tmp_path):
    scenarios.run("exported_in_bfloat16", tmp_path / "alone")
    folders = made / "exported_in_bfloat16-fsdp" / "model", tmp_path / "alone" / "model"
    assert len(list(folders[0].glob("*.safetensors"))) > 1
    sharded, alone = (AutoModelForCausalLM.from_pretrained(folder).state_dict() for folder in folders)
    assert_close(sharded, alone, atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize("job", ["half_precision", "half_precision_with_lora_and_layer_norms"])
def test_half_precision_works_in_shards(made, job, tmp_path):
    scenarios.run(job, tmp_path / "alone")
    (sharded,), (alone,) = metrics(made / f"{job}-fsdp"), metrics(tmp_path / "alone")
    assert sharded["kl"] < 1e-6
    assert sharded["grad_norm"] == pytest.approx(alone["grad_norm"], rel=0.1)


@pytest.mark.parametrize(("parallel", "stored"), [("ddp", "tensors.safetensors"), ("fsdp", "shards")])
def test_a_reward_that_fails_on_one_process_stops_both_and_shards_resume(made, parallel, stored, tmp_path):
    run = made / f"reward_fails-{parallel}"
    for outcome in outcomes(made, run.name):
        assert "ZeroDivisionError" in outcome["error"]
        assert "(process 1)" in outcome["error"]
    assert (run / "checkpoints" / "step-000002" / stored).exists()
    scenarios.run("resumed", tmp_path / "alone")
    assert_same_work(run, tmp_path / "alone")


def test_a_signal_to_one_process_stops_both_and_one_process_resumes_from_the_shards(made, tmp_path, capsys):
    assert [outcome["error"] for outcome in outcomes(made, "interrupted-fsdp")] == ["KeyboardInterrupt: "] * 2
    run = shutil.copytree(made / "interrupted-fsdp", tmp_path / "run")
    assert len(list((run / "checkpoints" / "step-000002" / "shards").glob("*.distcp"))) == 2
    scenarios.run("resumed", run)
    assert "after step 2" in capsys.readouterr().err
    scenarios.run("resumed", tmp_path / "alone")
    assert_same_work(run, tmp_path / "alone")


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("other_data", "InputError: --prompts differs between processes 0 and 1"),
        ("other_rows", "InputError: --data differs between processes 0 and 1"),
        ("environment_fails", "InputError: Failing.reset raised AssertionError: Not here"),
        ("out_is_a_file", "InputError: --out"),
    ],
)
def test_bad_input_is_named_as_that_on_every_process(made, job, message):
    for outcome in outcomes(made, f"{job}-ddp"):
        assert outcome["error"].startswith(message)
