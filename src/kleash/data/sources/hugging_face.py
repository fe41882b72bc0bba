"""Hugging Face datasets: loaded, saved in a folder, or on the hub."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kleash.data.columns import listed
from kleash.data.padding import without_padding
from kleash.data.sources.row_source import RowSource
from kleash.errors import InputError, brief
from kleash.terminal import excerpt

_USUAL_SPLITS = ("train", "validation", "test")


def open_loaded_dataset(dataset: Any, name: str, split: str | None) -> RowSource:
    format = "Hugging Face dataset"
    notes: tuple[str, ...] = ()
    if isinstance(dataset, Mapping):
        if split is None and len(dataset) > 1 and "train" in dataset:
            notes = (f'of the splits {listed(dataset)}, "train" was read',)
        split = split or (next(iter(dataset)) if len(dataset) == 1 else "train")
        if split not in dataset:
            raise InputError(
                f'{name} has no split "{split}". Name one of {listed(dataset)} after a #, as in '
                f'"{name}#{next(iter(dataset), "test")}", or in Python pass that split itself.'
            )
        dataset, format = dataset[split], f'{format}, split "{split}"'
    elif split is not None:
        raise InputError(f'{name} has no splits. Leave out "#{split}".')
    rows = dataset.with_format(None)
    return RowSource(format, lambda: enumerate(map(without_padding, rows), 1), notes)


def _import_datasets(subject: str) -> Any:
    try:
        import datasets
    except ImportError:
        raise InputError(f"{subject}, install its reader: pip install datasets") from None
    return datasets


def open_saved_dataset(folder: Path, split: str | None) -> RowSource:
    """A folder from `save_to_disk`."""
    datasets = _import_datasets(f"{folder} is a saved dataset. To read it")
    try:
        dataset = datasets.load_from_disk(str(folder))
    except Exception as error:  # Arrow and the file system each raise their own kinds.
        raise InputError(
            f"The dataset in {folder} could not be loaded ({brief(error)}). Save it again."
        ) from None
    return open_loaded_dataset(dataset, str(folder), split)


def open_hub_dataset(name: str, revision: str | None, parts: Sequence[str]) -> RowSource:
    """`parts` is a configuration and a split, or one of the two, or neither."""
    called = f"{name}@{revision}" if revision else name
    subject = f"{called} is not a file. If it is a dataset{'' if Path(name).is_dir() else ' on the hub'}"
    datasets = _import_datasets(subject)
    problems = []
    for config, split in _interpretations(called, parts):
        try:
            dataset = datasets.load_dataset(
                *filter(None, (name, config)), **({"revision": revision} if revision else {})
            )
        except Exception as error:  # The hub, the network and Arrow each raise their own kinds.
            # datasets lists the configurations on its error's second line.
            problems.append(f"{type(error).__name__}: {excerpt(str(error), 400)}")
            continue
        if problems and split is not None and split not in dataset:
            raise InputError(
                f'{called} has no split "{split}", and could not load a configuration of that name '
                f"({problems[0]}). Its splits are {listed(dataset)}."
            )
        if len(parts) == 1 and split in _USUAL_SPLITS and split not in dataset:
            problems.append(f'it has no split "{split}", only {listed(dataset)}')
            continue
        source = open_loaded_dataset(dataset, f"{called}#{config}" if config else called, split)
        return replace(source, format=f'{source.format}, configuration "{config}"') if config else source
    raise InputError(
        f"{subject}, it could not be loaded ({problems[0]}). Check the name, which is "
        "OWNER/NAME[@REVISION][#CONFIG][#SPLIT]."
    )


def _interpretations(name: str, parts: Sequence[str]) -> list[tuple[str | None, str | None]]:
    """The configuration and the split that the parts may mean, the likelier first.

    A configuration that does not exist fails before any data is downloaded, so it is cheap to try.
    """
    match parts:
        case []:
            return [(None, None)]
        case [part]:
            return [(None, part), (part, None)] if part in _USUAL_SPLITS else [(part, None), (None, part)]
        case [config, split]:
            return [(config, split)]
    raise InputError(f'{name} is followed by {listed(parts)}. Give at most "#CONFIG#SPLIT".')
