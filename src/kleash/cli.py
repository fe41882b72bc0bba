"""The command line: from flags to settings to one call. Nothing slow is imported until it is needed."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence

import kleash
from kleash.errors import InputError, KleashError, suggest

# Each command's settings are the class of this name in kleash.settings.<command>.
COMMANDS = {
    "demo": ("DemoSettings", "The whole story on small public models, with no files needed"),
    "check": ("CheckSettings", "Say how a data file is read, and show which tokens would be trained"),
    "sft": ("SFTSettings", "Supervised fine-tuning: makes the reference"),
    "reward": ("RewardSettings", "Fit a Bradley-Terry reward model to comparisons"),
    "score": ("ScoreSettings", "Score replies or pairs in bulk"),
    "probe": ("ProbeSettings", "Find a reward's blind spots before training against it"),
    "ppo": ("PPOSettings", "Tune a model against a reward, on a KL leash"),
    "dpo": ("DPOSettings", "Tune a model straight from comparisons"),
    "sweep": ("SweepSettings", "Reward, judge and KL across leash strengths"),
    "generate": ("GenerateSettings", "Sample replies, or keep the best of several"),
    "audit": ("AuditSettings", "Better or hacked? Compare two models, or two files of replies"),
    "collect": ("CollectSettings", "Sample fresh pairs to compare, and have a judge label them"),
    "label": ("LabelSettings", "Label pairs on a local web page"),
    "run": ("RunSettings", "SFT, reward model and PPO in a chain, with rounds of fresh comparisons"),
    "report": ("ReportSettings", "Rebuild a run's report, or compare runs"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model's text may not fit the locale.
    try:
        return _run(list(sys.argv[1:] if arguments is None else arguments))
    except (KleashError, MemoryError) as error:
        from kleash.terminal import printable

        print(printable(f"error: {str(error) or 'Memory ran out.'}"), file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader has seen enough. Without this, Python fails again as it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _run(arguments: list[str]) -> int:
    if arguments[:1] == ["--version"]:
        print("kleash", getattr(kleash, "__version__"))  # noqa: B009
        return 0
    if not arguments:
        _overview().print_help(sys.stderr)
        return 2
    if arguments[0].startswith("-"):
        _overview().parse_args(arguments)  # Prints the help or the usage, and exits.
    name, *flags = arguments
    if name not in COMMANDS:
        raise InputError(f'There is no command "{name}".{suggest(name, COMMANDS)} See kleash --help.')

    from kleash.devices.launch import rank_and_world_size
    from kleash.runs.interrupts import interruptible
    from kleash.settings.base import validated
    from kleash.settings.flags import read_flags

    class_name, summary = COMMANDS[name]
    declaration = getattr(importlib.import_module(f"kleash.settings.{name}"), class_name)
    values = read_flags(declaration, f"kleash {name}", summary, flags)
    settings = validated(declaration, **values)  # Here too, so that a typo is not kept waiting for torch.
    rank, processes = rank_and_world_size()
    if processes > 1 and not hasattr(settings, "parallel"):
        raise InputError(
            f"kleash {name} runs in one process. Launch one; "
            "ppo, dpo, sft, reward, generate and score are the commands that take several."
        )
    with interruptible():
        result = getattr(kleash, name)(**values)
    if rank == 0 or processes == 1:
        print(result, flush=True)
    return getattr(result, "exit_code", 0)


def _overview() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kleash",
        description="RLHF that tells you whether it worked.",
        epilog="kleash COMMAND --help lists a command's flags.",
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser
