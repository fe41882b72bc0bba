import gc
import itertools
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import tiny
import torch
import transformers
from enumerable import order_reward

import kleash
from kleash.devices import kernels
from kleash.forward import compiling, graphs, varlen
from kleash.models.quiet import hiding_bitsandbytes

# Tiny models gain nothing from threads, and tests run side by side.
torch.set_num_threads(1)
transformers.utils.logging.disable_progress_bar()


def pytest_collection_finish():
    gc.freeze()  # Or every full collection would walk all of torch and transformers.


@pytest.fixture(autouse=True)
def on_the_cpu(request, monkeypatch):
    """Unless a test is marked for a GPU, `--device auto` means the CPU, in subprocesses too."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(autouse=True)
def real_and_pretend_gpus_apart(request):
    """These remember things about a device, and the pretend one has the real one's name."""
    caches = (graphs._capture_stream, varlen._works, kernels._token_ids, compiling._compiled)
    for cached in caches if request.node.get_closest_marker("gpu") else ():
        cached.cache_clear()
        request.addfinalizer(cached.cache_clear)


@pytest.fixture(autouse=True, scope="session")
def no_waiting_for_the_disk():
    """It takes a tenth of a tiny run, and guards only against a loss of power."""
    with patch("os.fsync", lambda descriptor: None):
        yield


@pytest.fixture(autouse=True, scope="session")
def no_kernels_from_the_hub():
    """For tests that call peft themselves."""
    with hiding_bitsandbytes():
        yield


@pytest.fixture
def no_report(monkeypatch):
    """Drawing the charts takes longer than a tiny run."""
    monkeypatch.setattr("kleash.evaluation.conclusion.write_run_page", lambda folder, page: [])


@pytest.fixture
def new_folder(tmp_path):
    numbers = itertools.count()
    return lambda: tmp_path / f"run-{next(numbers)}"


@pytest.fixture
def train(new_folder, no_report):
    """`kleash.ppo` for a few steps on the enumerable language, with any setting overridden."""

    def run(**settings):
        defaults = {
            "policy": tiny.language_model(),
            "prompts": tiny.prompts(),
            "reward": order_reward,
            "out": new_folder(),
            "steps": 3,
            "batch_size": 8,
            "max_new_tokens": 4,
            "eval_every": 1000,
            "eval_size": 4,
        }
        return kleash.ppo(**{**defaults, **settings})

    return run


@pytest.fixture(scope="module")
def chromium():
    """Not shared more widely, since no other event loop can run while Playwright's does."""
    playwright = pytest.importorskip("playwright.sync_api")
    found = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if found is None:
        pytest.skip("needs Chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=found)


@pytest.fixture
def open_page(chromium):
    """Opens an address in a window of its own. The test fails if the page logs an error or opens a dialog."""
    pages, complaints = [], []

    def open_(url, width=1280, **options):
        pages.append(page := chromium.new_page(viewport={"width": width, "height": 800}, **options))
        page.on(
            "console", lambda line: "Failed to load resource" in line.text or complaints.append(line.text)
        )
        for event in ("pageerror", "dialog"):
            page.on(event, lambda complaint: complaints.append(complaint))
        page.goto(url)
        return page

    yield open_
    for page in pages:
        page.close()
    assert complaints == []


@pytest.fixture
def public_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data is not in ../shared/data")
    return folder
