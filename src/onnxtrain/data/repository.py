"""A Hub repository of a model or a dataset, at one commit. Without the Hub, the cache serves."""

import contextlib
import glob
import re
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from onnxtrain.errors import OnnxTrainError

Kind = Literal["model", "dataset"]
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
PATIENCE = 10.0
"""The seconds that the Hub has to list a repository, when the cache could serve instead."""
_PATIENCE_WITHOUT_CACHE = 60.0


class NotThereError(OnnxTrainError):
    """The repository's list of files lacks what is wanted."""


class Repository:
    def __init__(self, name: str, kind: Kind, revision: str | None, *, online: bool) -> None:
        import huggingface_hub as hub  # Slow, and local files never need it.

        self.name, self._kind, self._online, self.is_listed = name, kind, online, True
        # Transformers 4 pins a client that has neither this function nor cached listings.
        is_old = not hasattr(hub, "resolve_revision")
        options: Any = {"repo_type": kind, "revision": revision, "allow_patterns": []}
        if online:
            self.commit = (
                Path(hub.snapshot_download(name, **options)).name
                if is_old
                else hub.resolve_revision(name, repo_type=kind, revision=revision).resolved
            )
            files = hub.list_repo_files(name, repo_type=kind, revision=self.commit)
        else:
            root = Path(hub.snapshot_download(name, local_files_only=True, **options))
            self.commit, files = root.name, []
            if not is_old:
                with contextlib.suppress(hub.errors.CachedRepoTreeNotFoundError):
                    tree = hub.get_cached_repo_tree(name, repo_type=kind, revision=self.commit)
                    files = [each.path for each in tree]
            if not files:
                present, self.is_listed = filter(Path.is_file, root.rglob("*")), False
                files = [file.relative_to(root).as_posix() for file in present]
        self.files = sorted(map(PurePosixPath, files))
        self.root = Path()
        """Where the fetched files lie."""

    def fetch(self, files: Iterable[PurePosixPath]) -> None:
        import huggingface_hub as hub

        if wanted := sorted({*self.files}.intersection(files)):
            root = hub.snapshot_download(
                self.name,
                repo_type=self._kind,
                revision=self.commit,
                allow_patterns=[glob.escape(str(file)) for file in wanted],
                local_files_only=not self._online,
            )
            self.root = Path(root)
            for file in wanted:  # The client may answer a broken connection with what it has.
                (self.root / file).stat()


def download(
    name: str,
    kind: Kind,
    revision: str | None,
    choose: Callable[[Repository], Path],
    notify: Callable[[str], None],
) -> tuple[Path, str]:
    """The place of what `choose` has fetched, and its commit."""
    from huggingface_hub import errors

    cached = None
    with contextlib.suppress(errors.LocalEntryNotFoundError, errors.HFValidationError):
        cached = Repository(name, kind, revision, online=False)
    try:
        seconds = PATIENCE if cached else _PATIENCE_WITHOUT_CACHE
        online = _opened_within(seconds, lambda: Repository(name, kind, revision, online=True))
        return choose(online), online.commit
    except OnnxTrainError:
        raise
    except Exception as error:  # The client's network errors share no narrower base.
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        with contextlib.suppress(FileNotFoundError, NotThereError):
            if cached:
                place = choose(cached)
                notify(f"The Hub did not answer ({cause}), so the cached copy of {name} is used.")
                if not cached.is_listed:
                    notify("The cache has no list of its files, so it may lack some.")
                return place, cached.commit
        raise OnnxTrainError(
            f"{name} is not a local path, and cannot be fetched from the Hub: {cause}\n"
            + ("The cache has only some of its files. " if cached else "")
            + f"Check the name{', the revision' if revision else ''} and the network. "
            + f"A gated {kind} needs `hf auth login`."
        ) from error


def _opened_within(seconds: float, opened: Callable[[], Repository]) -> Repository:
    """The client sets no time limit on a listing, so a thread that can be left behind makes it."""
    future = Future[Repository]()

    def work() -> None:
        try:
            future.set_result(opened())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future.result(seconds)
