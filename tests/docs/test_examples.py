"""The manual's commands and programs really run, on tiny models."""

import json
import re
import sys
from dataclasses import fields
from pathlib import Path

import pytest
from docs.givens import Givens
from docs.pages import PAGES, blocks, read
from docs.reader import Reader
from markupsafe import Markup
from scoring.judge_server import grading, serving
from werkzeug.serving import BaseWSGIServer

import kleash
from kleash.cli import COMMANDS, declaration_of
from kleash.reporting.charts import Chart
from kleash.settings.base import validated

# These replace an example's own sizes, and its server, once those have been validated.
_SMALL = {
    "ppo": {"steps": 1, "max_new_tokens": 2, "eval_size": 2, "sampler": "local", "max_staleness": 0},
    "sweep": {"steps": 1, "max_new_tokens": 2, "eval_size": 2},
    "dpo": {"max_new_tokens": 2, "eval_size": 2},
    "generate": {"max_new_tokens": 2, "sampler": "local"},
    "collect": {"pairs": 8, "max_new_tokens": 2},
    "probe": {"eval_size": 8},
}
_SMALL_RECIPE = {"rounds": 2, "pairs": 12, "final_pairs": 4, "steps": 1, "epochs": 1, "max_new_tokens": 2}


def _shrunk(name, function):
    declaration = declaration_of(name)
    by_position = [field.name for field in fields(declaration) if not field.kw_only]

    def call(*arguments, **named):
        validated(declaration, *arguments, **named)
        values = {**dict(zip(by_position, arguments, strict=False)), **named}
        if name == "run":
            _shrink_recipe(Path(values["recipe"]))
        if name == "label" and not {"export", "answers"} & set(values):
            values["port"] = 0
        if name in ("audit", "probe") and {"prompts", "policy"} & set(values):
            values["max_new_tokens"] = 2
        if name == "watch" and "prompts" in values:
            values |= {"max_new_tokens": 2, "eval_size": 2}
        # A page that names its checkpoints needs its steps.
        steps = {"steps": values["steps"]} if "checkpoint_every" in values else {}
        return function(**{**values, **_SMALL.get(name, {}), **steps})

    return call


def _shrink_recipe(path):
    text = path.read_text(encoding="utf-8")
    for key, size in _SMALL_RECIPE.items():
        text = re.sub(rf"^{key} = \d+", f"{key} = {size}", text, flags=re.M)
    path.write_text(text, encoding="utf-8")


def _label_and_leave(server):
    page = server.app.test_client()
    view = page.post("/pair", json={"tab": "one"}).json
    while "token" in view:
        view = page.post("/answer", json={"tab": "one", "token": view["token"], "choice": "left"}).json
    assert view["done"] == view["total"] > 0
    raise KeyboardInterrupt


@pytest.fixture(scope="module")
def givens(tmp_path_factory):
    return Givens(tmp_path_factory.mktemp("givens"))


@pytest.fixture
def reader(givens, tmp_path, monkeypatch):
    givens.lay_out(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # Loading a reward function adds its folder.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    # Or a page could pass only where a model that it names has been downloaded.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty hub cache"))
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setattr(BaseWSGIServer, "serve_forever", _label_and_leave)
    for module in ("curves", "probe_page"):  # Drawing the charts takes longer than a tiny run.
        monkeypatch.setattr(f"kleash.reporting.{module}.draw", lambda title, *_, **__: Chart(title, Markup()))
    for name in COMMANDS:
        monkeypatch.setitem(vars(kleash), name, _shrunk(name, getattr(kleash, name)))
    with serving(grading) as judge:
        yield Reader(givens, f"http://127.0.0.1:{judge.server_port}")


_AFTER_A_RUN = "docs/guides/after-a-run.md"


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(read(page)) and page != _AFTER_A_RUN])
def test_a_page_can_be_followed(reader, page):
    reader.follow(read(page))


def test_the_guide_ends_with_an_export_of_the_extended_and_judged_run(reader):
    reader.follow(read(_AFTER_A_RUN))
    verdict = json.loads(Path("runs/brief/verdict.json").read_bytes())
    assert verdict["exported_step"] > 6 and verdict["figures"]["judge"]
    assert f"kleash_verdict: {verdict['verdict']}" in Path("models/brief/README.md").read_text("utf-8")


def test_the_readme_leaves_the_model_and_report_that_it_promises(reader):
    reader.follow(read("README.md"))
    assert Path("runs/six-words/report.html").exists()
    assert Path("runs/six-words/model/model.safetensors").exists()


@pytest.mark.parametrize(
    ("language", "code", "complaint"),
    [
        ("sh", "kleash check votes.csv --jsno", "This failed"),
        ("sh", "kleash check absent.csv", "This failed"),
        ("sh", "torchrun --nproc-per-node 2 -m kleash ppo --config ppo.toml --steps 0", "This failed"),
        ("sh", "ls", "Nothing here runs"),
        ("sh", "make tset", "make tset"),
        ("bash", "kleash check votes.csv", "Nothing here runs"),
        ("", "kleash check votes.csv", "Mark this block"),
        ("python", "import kleash; kleash.ppo('m', 'p', 'r', 'o', steps=0)", "--steps is 0"),
    ],
)
def test_a_wrong_example_is_noticed(reader, language, code, complaint):
    with pytest.raises((AssertionError, kleash.InputError), match=complaint):
        reader.follow(f"```{language}\n{code}\n```")
