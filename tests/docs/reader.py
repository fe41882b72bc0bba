"""Follows a page as its reader would: saves its files, and runs its code from top to bottom."""

import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import fake_vllm
import openpyxl
from docs.pages import ROOT, blocks

from kleash.cli import main

# Every other command must be kleash's own or an example's script, and is run.
NOT_RUN = {
    r"make\b": "it runs this suite, or works for minutes on real models",
    r"pip install ": "it needs the network",
    r"(\S+=\S+ )*(\.venv/bin/)?python3? -m studies\b": "a study takes minutes to hours",
    r"(\S+=\S+ )*vllm serve ": "it needs vLLM; its flags are checked against the stand-in's",
    r"pytest ": "it runs other tests of this suite",
    r"python -m benchmarks\.(memory_table$|gpu\.trace )": "it is a benchmark, run from the checkout",
    r"\.venv/bin/python tests/docs/flag_tables\.py$": "it writes to the checkout; its output is tested",
}
_LAUNCHER = re.compile(r"(torchrun|accelerate launch|python) (.* )?-m (?=kleash )")
_FILE_NAME = re.compile(r"# ([\w-]+\.(?:py|toml))\n")
_JUDGE_SERVER = "http://localhost:8000"


def commands(block):
    for line in re.sub(r"\\\n", " ", block).splitlines():
        if words := shlex.split(line, comments=True):
            yield shlex.join(words)


class Reader:
    """Works in the current folder."""

    def __init__(self, givens, judge_address):
        self._givens = givens
        self._judge_address = judge_address
        self._names = {}

    def follow(self, text):
        for language, block in blocks(text):
            if language in ("sh", "python", "toml"):
                getattr(self, f"_{language}")(block)
            else:
                assert language in ("", "json", "text"), f"Nothing here runs {language}:\n{block}"
                assert not re.search(r"(^|-m )kleash ", block, re.M), f"Mark this block as sh:\n{block}"

    def _local(self, code):
        addresses = re.findall(r"\w+://[^/\s\"']*", code)
        assert set(addresses) <= {_JUDGE_SERVER}, f"There is no stand-in for {addresses}"
        return code.replace(_JUDGE_SERVER, self._judge_address)

    def _toml(self, block):
        named = _FILE_NAME.match(block)
        assert named, f"Name this file in a comment on its first line:\n{block}"
        Path(named[1]).write_text(self._local(block), encoding="utf-8")

    def _python(self, block):
        code = compile(self._local(block), "<the manual>", "exec")
        if "from trl" in block:
            return  # TRL is no dependency, so its example is only compiled.
        if _FILE_NAME.match(block):
            self._toml(block)
        exec(code, self._names)

    def _sh(self, block):
        for command in commands(block):
            if any(re.match(pattern, command) for pattern in NOT_RUN):
                _check_what_it_names(command)
                continue
            if script := re.fullmatch(r"python (examples/\S+\.py)", command):
                sys.path.insert(0, str(Path(script[1]).parent.resolve()))
                runpy.run_path(script[1], run_name="__main__")
                continue
            # Launchers have tests of their own. Here their command runs as one process.
            if launcher := _LAUNCHER.match(command):
                command = command[launcher.end() :]
            program, *arguments = shlex.split(self._local(command))
            assert program == "kleash", f"Nothing here runs: {command}. Give the reason in NOT_RUN."
            self._givens.supply_runs(command, Path.cwd())
            _fill_in_answers(arguments)
            assert main(arguments) == 0, f"This failed: {command}"


def _check_what_it_names(command):
    program, *arguments = shlex.split(command)
    if program == "make":
        assert f"\n{arguments[0]}:" in (ROOT / "Makefile").read_text(encoding="utf-8"), command
    if "serve" in arguments:
        fake_vllm.parse(arguments[arguments.index("serve") :])
    for script in (argument for argument in arguments if argument.endswith(".py")):
        assert (ROOT / script).exists(), command
    for module in re.findall(r"-m ((?:studies|benchmarks)\.[\w.]+)", command):
        path = ROOT.joinpath(*module.split("."))
        assert path.with_suffix(".py").exists() or (path / "__main__.py").exists(), command


def _fill_in_answers(arguments):
    """What a labeller does between `label --export` and `label --answers`."""
    if "--answers" not in arguments:
        return
    path = Path(arguments[arguments.index("--answers") + 1])
    if path.suffix == ".xlsx":
        book = openpyxl.load_workbook(path)
        header, *rows = book.active.rows
        for row in rows:
            row[[cell.value for cell in header].index("winner")].value = "left"
        book.save(path)
    else:
        tasks = json.loads(Path("tasks.json").read_text(encoding="utf-8"))
        choice = {"from_name": "winner", "type": "choices", "value": {"choices": ["right"]}}
        annotations = [{"completed_by": 1, "result": [choice]}]
        path.write_text(
            json.dumps([{**task, "annotations": annotations} for task in tasks]), encoding="utf-8"
        )
