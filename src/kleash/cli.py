"""The command line: from flags to settings to one call. Nothing slow is imported until it is needed."""

import argparse
import atexit
import io
import os
import pkgutil
import sys
import threading
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn

import kleash
from kleash.errors import InputError, KleashError, brief, suggest

_TRACEBACK = "KLEASH_TRACEBACK"
_SECONDS_FOR_THREADS = 3

# Each command's settings class, within kleash.settings, and its summary.
COMMANDS = {
    "demo": (
        "workflows.DemoSettings",
        "Train a small public model with and without a KL penalty; needs no files",
    ),
    "check": (
        "inspection.CheckSettings",
        "Show how a data file is read, and which tokens would be trained on",
    ),
    "sft": ("supervised.SFTSettings", "Fine-tune a model on example replies (SFT)"),
    "reward": ("supervised.RewardSettings", "Train a Bradley-Terry reward model on preference data"),
    "score": ("inference.ScoreSettings", "Score replies or pairs in bulk"),
    "probe": ("inspection.ProbeSettings", "Find a reward's biases before training against it"),
    "ppo": ("ppo.PPOSettings", "Train a model against a reward with PPO, RLOO or GRPO and a KL penalty"),
    "dpo": ("supervised.DPOSettings", "Train a model directly on preference data (DPO)"),
    "sweep": ("ppo.SweepSettings", "Run ppo at several KL coefficients, and compare the results"),
    "generate": ("inference.GenerateSettings", "Sample replies, optionally with best-of-n"),
    "audit": ("inspection.AuditSettings", "Compare two models, or two files of replies, and give a verdict"),
    "watch": (
        "watch.WatchSettings",
        "Look for reward hacking in another trainer's checkpoints or rollout dumps",
    ),
    "collect": ("inference.CollectSettings", "Sample pairs of replies for a judge or for people to label"),
    "label": ("inference.LabelSettings", "Label pairs on a local web page"),
    "run": (
        "workflows.RunSettings",
        "Run a recipe: SFT, then rounds of labelling, reward modelling and PPO or DPO",
    ),
    "export": ("export.ExportSettings", "Write a run's model or a checkpoint as a plain folder, or push it"),
    "report": ("inspection.ReportSettings", "Rebuild a run's report, or compare runs"),
}


def declaration_of(command: str) -> Any:
    return pkgutil.resolve_name(f"kleash.settings.{COMMANDS[command][0]}")


def program() -> NoReturn:
    """The `kleash` command. Python waits for every thread on exit, and a reward may have left one stuck."""
    code = main()
    watchdog = threading.Timer(_SECONDS_FOR_THREADS, os._exit, [code])
    watchdog.daemon = True
    watchdog.start()
    atexit.register(watchdog.cancel)  # This runs once the threads have ended.
    sys.exit(code)


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model's text may not fit the locale.
    try:
        return _run(list(sys.argv[1:] if arguments is None else arguments))
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:
        _discard_stdout()  # The reader has seen enough.
        return 1
    except SystemExit:
        raise  # From argparse, after the help or the usage.
    except BaseException as error:
        from kleash.terminal import printable

        if os.environ.get(_TRACEBACK, "0") not in ("", "0"):
            print(printable("".join(traceback.format_exception(error))), end="", file=sys.stderr)
        print(printable(f"error: {_message(error)}"), file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1


def _message(error: BaseException) -> str:
    if isinstance(error, KleashError | MemoryError):
        return str(error) or "Memory ran out."
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"Unexpected {brief(error)} ({frame.filename}, line {frame.lineno}). "
        f"For a traceback to put in a bug report, run the command again with {_TRACEBACK}=1."
    )


def _discard_stdout() -> None:
    """Without this, Python fails again as it flushes on exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _print_result(result: object) -> None:
    try:
        print(result, flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        _discard_stdout()
        raise KleashError(
            f"The work is done, but its result could not be printed ({brief(error)})."
        ) from error


def _run(arguments: list[str]) -> int:
    if arguments[:1] == ["--version"]:
        print("kleash", kleash.__version__)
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

    declaration, summary = declaration_of(name), COMMANDS[name][1]
    values = read_flags(declaration, f"kleash {name}", summary, flags)
    is_dry_run = values.pop("dry_run", False)
    settings = validated(declaration, **values)  # Early, to report a typo before torch's slow import.
    rank, processes = rank_and_world_size()
    if is_dry_run:
        from kleash.stages.dry_run import describe_memory

        if rank == 0 or processes == 1:
            _print_result(describe_memory(settings))
        return 0
    if processes > 1 and not hasattr(settings, "parallel"):
        raise InputError(
            f"kleash {name} runs in one process. Start it without a launcher. "
            "Only ppo, dpo, sft, reward, generate and score can run on several processes."
        )
    try:
        with interruptible():
            result = getattr(kleash, name)(**values)
    except SystemExit as error:  # Its code, which may be 0, is not the command's.
        raise KleashError(
            f"kleash {name} did not finish, because code that it ran called exit({error.code!r}). "
            f"To see where, run the command again with {_TRACEBACK}=1."
        ) from error
    if rank == 0 or processes == 1:
        _print_result(result)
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
