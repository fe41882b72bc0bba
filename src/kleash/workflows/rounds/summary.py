"""The top of a recipe's folder: the newest model, the verdict, and the summary behind the report."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from kleash.models.cards import Card
from kleash.reporting.reports import ROUNDS, write_rounds_report
from kleash.runs.files import PARTIAL, DamagedFile, as_plain, atomic, file_digest, read_json, write_json
from kleash.runs.folder import digest
from kleash.runs.layout import MODEL, REPORT, RESULT, SAMPLES, TRAINED_PROMPTS, VERDICT
from kleash.settings.recipe_keys import PREVIOUS
from kleash.workflows.rounds.accuracy import accuracy_table
from kleash.workflows.rounds.chain import AUDIT, SFT, Chain, Round
from kleash.workflows.rounds.labels import WaitingForLabels
from kleash.workflows.rounds.provenance import describe_judge, describe_labels, label_sources


def show_progress(chain: Chain, stage: str) -> None:
    """A stage is about to run, so withdraw the model and verdict, which no longer describe the whole run."""
    _publish(chain, {**_summary(chain), "working_on": stage}, None)


def conclude(chain: Chain, waiting: WaitingForLabels | None) -> dict[str, Any]:
    policies = [round_.policy for round_ in chain.rounds if round_.policy is not None]
    summary = {**_summary(chain), "accuracy": accuracy_table(chain)}
    if policies:
        summary["model"] = policies[-1].fingerprint
    if waiting is not None:
        summary["waiting"] = {"missing": waiting.missing, "command": waiting.command}
    else:
        summary["audit"] = {"folder": AUDIT, "fingerprint": digest([read_json(chain.out / AUDIT / VERDICT)])}
    _publish(chain, summary, policies[-1].value if policies else None)
    return summary


def _summary(chain: Chain) -> dict[str, Any]:
    recipe, inputs = chain.recipe, chain.inputs
    sources = label_sources(chain)
    judge_labelled, about_judge = describe_judge(chain, sources)
    reference = inputs.tables[recipe.tuner].get("reference")
    parts = {"train": inputs.prompts.train, "watch": inputs.prompts.watch, "verdict": inputs.prompts.verdict}
    return {
        "planned_rounds": recipe.plan.rounds,
        "tuner": recipe.tuner,
        "sft": SFT if "sft" in inputs.tables else None,
        "leash": "start" if reference is None else PREVIOUS if reference == PREVIOUS else "other",
        "prompts": {name: len(read.records) if read else 0 for name, read in parts.items()},
        "verdict_prompts_in_sft": inputs.verdict_prompts_in_sft,
        "pairs_are_mixed": "against" in inputs.tables.get("collect", {}),
        "labels": sources,
        "judge_labelled": judge_labelled,
        "sentences": [describe_labels(sources), about_judge],
        "rounds": [_round(chain, round_) for round_ in chain.rounds if round_.comparisons],
        **dict.fromkeys(("accuracy", "model", "working_on", "waiting", "audit")),
    }


def _round(chain: Chain, round_: Round) -> dict[str, Any]:
    row: dict[str, Any] = {
        "round": round_.number,
        "comparisons": len(round_.comparisons),
        "collected": len(round_.collected.pairs) if round_.collected else 0,
        "reward": None,
        "policy": None,
    }
    if round_.reward is not None:
        figures = read_json(round_.reward.value / RESULT)["figures"]
        row["reward"] = {"folder": round_.name("reward"), "accuracy": figures["accuracy"]}
    if round_.policy is not None:
        verdict = read_json(round_.policy.value / VERDICT)
        row["policy"] = {
            "folder": round_.name(chain.recipe.tuner),
            "steps": read_json(round_.policy.value / RESULT)["steps"],
            **{name: verdict[name] for name in ("verdict", "exported_step", "figures")},
        }
    return row


def _publish(chain: Chain, summary: dict[str, Any], policy: Path | None) -> None:
    """The summary is deleted first and written last, so that it never describes files from another run."""
    out = chain.out
    with suppress(DamagedFile):
        if read_json(out / ROUNDS) == as_plain(summary) and _has_whole_copies(chain, policy):
            return
    for name in (RESULT, ROUNDS, REPORT, VERDICT, SAMPLES, TRAINED_PROMPTS):
        (out / name).unlink(missing_ok=True)
    _remove_folder(out / MODEL)
    if policy is not None:
        with atomic(out / MODEL) as partial:
            shutil.copytree(policy / MODEL, partial, copy_function=_link_or_copy)
            verdict_of = out / AUDIT if chain.is_finished else None
            Card(policy, read_json(policy / RESULT), verdict_of=verdict_of).write(partial)
        # So that a later audit knows the prompts of every round, and not only the last one's.
        digests = chain.trained_prompts()
        if "sft" in chain.inputs.tables:
            digests.update(read_json(out / SFT / TRAINED_PROMPTS)["digests"])
        write_json(out / TRAINED_PROMPTS, {"digests": sorted(digests)})
    for name in (SAMPLES, VERDICT) if chain.is_finished else ():
        with atomic(out / name) as partial:
            shutil.copyfile(out / AUDIT / name, partial)
    write_json(out / ROUNDS, summary)
    write_rounds_report(out)


def _has_whole_copies(chain: Chain, policy: Path | None) -> bool:
    out = chain.out
    copies = {out / name: out / AUDIT / name for name in (SAMPLES, VERDICT) if chain.is_finished}
    if policy is not None:
        copies |= {out / MODEL / file.name: file for file in (policy / MODEL).glob("*.safetensors")}
        if not all((out / MODEL / file.name).exists() for file in (policy / MODEL).iterdir()):
            return False
    return (
        (out / REPORT).exists()
        and (out / MODEL).exists() == (policy is not None)
        and all(
            copy.is_file() and (copy.samefile(source) or file_digest(copy) == file_digest(source))
            for copy, source in copies.items()
        )
    )


def _remove_folder(folder: Path) -> None:
    """Renamed first, so that a kill cannot leave half a model under the name."""
    leaving = folder.with_name(f".{folder.name}{PARTIAL}")
    shutil.rmtree(leaving, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(leaving))


def _link_or_copy(source: str, target: str) -> None:
    """A hard link takes no space, and outlives the round's folder."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
