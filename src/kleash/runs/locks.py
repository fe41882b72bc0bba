"""The lock that keeps two runs out of one folder."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from kleash.errors import InputError, brief
from kleash.world import run_on_rank0, world

LOCK = ".lock"


@contextmanager
def locked(path: Path, record: str) -> Iterator[None]:
    """If no `record` has been written in it by the end, the folders that this created are removed."""
    created = [folder for folder in (path, *path.parents) if not folder.exists()]
    lock = _acquired(path, is_singleton=False)
    try:
        yield
    finally:
        with suppress(OSError):
            if not (path / record).exists():
                (path / LOCK).unlink()
                for folder in created:
                    folder.rmdir()
        lock.release()


def shared_lock(path: Path) -> BaseFileLock | None:
    """Take the folder on rank 0, against other programs only, and leave signals alone.

    It is for a callback, which is not told when its trainer fails, and may be made again in the same process.
    """
    held: list[BaseFileLock] = []
    run_on_rank0(lambda: held.append(_acquired(path, is_singleton=True)))
    require_one_folder(path)
    return next(iter(held), None)


def _acquired(path: Path, is_singleton: bool) -> BaseFileLock:
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path / LOCK, timeout=0, thread_local=not is_singleton, is_singleton=is_singleton)
        lock.acquire()
    except Timeout:
        raise InputError(
            f"Another run is using {path}. Wait for it to end, or choose another --out."
        ) from None
    except OSError as error:
        raise InputError(f"--out {path} cannot be written ({brief(error)}). Choose another folder.") from None
    return lock


def require_one_folder(path: Path) -> None:
    if not all(world().all_gather((path / LOCK).exists)):
        raise InputError(f"--out {path} is not one folder for all processes. Put it on a shared disk.")
