"""Brings the files of a model that are needed, and no others, into the Hugging Face cache."""

import io
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Any

from httpx2 import HTTPError
from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
)
from huggingface_hub.file_download import repo_folder_name
from tqdm import tqdm

from tvm_qwen.compiler.frontend.checkpoint.checkpoint import OPTIONAL_FILES
from tvm_qwen.compiler.frontend.checkpoint.quantized import read_method
from tvm_qwen.compiler.frontend.checkpoint.sentence_modules import SentenceModules, module_files
from tvm_qwen.compiler.frontend.checkpoint.tensors import INDEX_FILE, WHOLE_FILE, shard_names
from tvm_qwen.compiler.frontend.gguf.parts import parts_of
from tvm_qwen.compiler.frontend.gguf.tags import choose, models_among, tags_of
from tvm_qwen.models.families import Families, read_family
from tvm_qwen.system.errors import InputError, TvmQwenError
from tvm_qwen.system.progress import SILENT, Progress

_ONNX_FILES = ("model.onnx", "onnx/model.onnx")
# A repository that has a model has one of these.
_MAIN_FILES = ("config.json", *_ONNX_FILES)
# Without a tag, any of these comes before a GGUF file. A config.json often lies beside those.
_OTHER_WEIGHTS = {WHOLE_FILE, INDEX_FILE, *_ONNX_FILES}


class HubUnavailableError(TvmQwenError):
    """The hub did not deliver a model, and the cache does not have it."""


def download(
    hub_id: str, progress: Progress, families: Families, *, with_weights: bool = True
) -> Path:
    """The GGUF file that the id means, or else the repository's checkpoint folder or, if it has
    none that we support, its ONNX file."""
    with _explained(hub_id):
        if path := _fetch_gguf(hub_id, progress):
            progress.note(f"Using {path.name} for {hub_id}.")
            return path
        snapshot = _Snapshot(hub_id, progress)
        try:
            return snapshot.fetch_checkpoint(families, with_weights=with_weights)
        except InputError:
            if graph := snapshot.fetch_onnx():
                progress.note(f"{hub_id} has no supported checkpoint, so its ONNX file is used.")
                return graph
            raise


def download_description(hub_id: str, progress: Progress) -> Path:
    """What tells how a model is stored: its GGUF file, or the folder of its config.json."""
    with _explained(hub_id):
        return _fetch_gguf(hub_id, progress) or _Snapshot(hub_id, progress).folder


def _fetch_gguf(hub_id: str, progress: Progress) -> Path | None:
    """None if the id has no tag, and the repository has other weights or no GGUF model."""
    repo, is_tagged, tag = hub_id.partition(":")
    try:
        commits, failure = _hub_files(repo), None
    except (HTTPError, OSError) as error:
        commits, failure = _cached_files(repo), error
    models = models_among(commits)
    if not is_tagged and (_OTHER_WEIGHTS & commits.keys() or not models):
        return None
    if not (name := choose(models, tag)):
        offer = f"these tags: {', '.join(tags_of(models))}" if models else "no GGUF model"
        if not failure:
            raise InputError(f"{hub_id} is not on the hub, where {repo} has {offer}.")
        if models:
            raise _unavailable(hub_id, failure, f"The cache has {offer}")
        raise failure
    parts = [str(part) for part in parts_of(Path(name))]
    if missing := [part for part in parts if commits.get(part) != commits[name]]:
        raise failure or InputError(f"{repo} on the hub has no {missing[0]}.")
    try:
        first, *_ = (_fetch(repo, part, commits[name], progress) for part in parts)
    except errors.LocalEntryNotFoundError as error:
        raise error.__cause__ or error from None
    return first


def _hub_files(repo: str) -> dict[str, str]:
    """The commit of each file, which is the newest."""
    listing = HfApi().model_info(repo, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    return {each.rfilename: str(listing.sha) for each in listing.siblings or []}


def _cached_files(repo: str) -> dict[str, str]:
    """The commit of each file's latest download, since tags are fetched at different times."""
    home = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model"))
    files = sorted(filter(Path.is_file, home.glob("snapshots/*/**/*")), key=_time_of_link)
    places = (str(path.relative_to(home / "snapshots")).partition("/") for path in files)
    return {name: commit for commit, _, name in places}


def _time_of_link(path: Path) -> int:
    return path.lstat().st_mtime_ns


def _fetch(
    repo: str, name: str, commit: str | None, progress: Progress, *, offline: bool = False
) -> Path:
    bar = _reporting_to(progress, f"download {name}")
    return Path(
        hf_hub_download(repo, name, revision=commit, local_files_only=offline, tqdm_class=bar)
    )


class _Snapshot:
    """One commit of a repository: the newest, or the cached one when the hub does not answer."""

    def __init__(self, repo: str, progress: Progress) -> None:
        self.repo = repo
        self.progress = progress
        self.commit: str | None = None
        self.failure = _probe(repo)
        for name in _MAIN_FILES:
            if path := self.fetch(name):
                self.folder = path.parents[name.count("/")]
                self.commit = self.folder.name
                return
        raise self.failure or InputError(_has_no_model(repo))

    def fetch(self, name: str) -> Path | None:
        try:
            return _fetch(self.repo, name, self.commit, self.progress, offline=bool(self.failure))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError as error:
            # A mirror says "no such file" with a bare 404, which the library takes for an outage.
            if self.failure or _status(error.__cause__) == HTTPStatus.NOT_FOUND:
                return None
            raise error.__cause__ or error from None

    def require(self, name: str) -> Path:
        if path := self.fetch(name):
            return path
        raise self.failure or InputError(f"{self.repo} on the hub has no {name}.")

    def fetch_checkpoint(self, families: Families, *, with_weights: bool) -> Path:
        if not (config := self.fetch("config.json")):
            raise InputError(_has_no_model(self.repo))
        # What is refused is refused before gigabytes are fetched.
        hidden_size = read_family(config, families).config().hidden_size
        read_method(config)
        # The weights come last, so a cache that has them has the rest too.
        for name in itertools.chain(module_files(self.folder), OPTIONAL_FILES):
            self.fetch(name)
        is_embedding = SentenceModules.find(self.folder, hidden_size, SILENT)
        if not (with_weights or is_embedding):
            return self.folder
        if self.fetch(WHOLE_FILE):
            return self.folder
        if index := self.fetch(INDEX_FILE):
            for name in shard_names(index):
                self.require(name)
            return self.folder
        if self.failure and not self.fetch_onnx():
            raise self.failure
        raise InputError(f"{self.repo} has no safetensors weights, and pickles are never read.")

    def fetch_onnx(self) -> Path | None:
        for name in _ONNX_FILES:
            if graph := self.fetch(name):
                from tvm_qwen.compiler.frontend.onnx.model import data_files

                for data in data_files(graph):
                    self.require(str(PurePosixPath(name).parent / data))
                return graph
        return None


def _probe(repo: str) -> Exception | None:
    """Why the hub gives no model. Asked first, since a download retries for half a minute."""
    failure = None
    for name in _MAIN_FILES:
        try:
            get_hf_file_metadata(hf_hub_url(repo, name))
        except (HTTPError, OSError) as error:
            failure = error
            is_absent = _status(error) == HTTPStatus.NOT_FOUND
            if not is_absent or isinstance(error, errors.RepositoryNotFoundError):
                break
        else:
            return None
    return failure


def _has_no_model(repo: str) -> str:
    return (
        f"{repo} on the hub has no config.json, {', '.join(_ONNX_FILES)} or GGUF model. "
        "For an ONNX file of another name, download it and give its path."
    )


def _status(error: BaseException | None) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _reporting_to(progress: Progress, stage: str) -> type:
    """A tqdm class that passes a download's progress on instead of drawing it."""

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"file": io.StringIO(), "disable": False})

        def display(self, *_: Any, **__: Any) -> None:
            progress.advance(stage, self.n, self.total or self.n)

    return Bar


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError as error:
        raise InputError(f"{repo} is neither a local path nor a valid hub id.") from error
    except errors.GatedRepoError as error:
        raise InputError(
            f"{repo} is gated. Accept its terms on the hub, then run `hf auth login`."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise InputError(
            f"{repo} is neither a local path nor a model on the hub. "
            "Check the spelling; for a private model, run `hf auth login`."
        ) from error
    except errors.RemoteEntryNotFoundError as error:
        raise InputError(_has_no_model(repo)) from error
    except (HTTPError, OSError, RuntimeError) as error:  # Xet transfers raise RuntimeError
        advice = "Check the name and the connection, or give the folder of a copy"
        raise _unavailable(repo, error, advice) from error


def _unavailable(hub_id: str, error: Exception, advice: str) -> HubUnavailableError:
    if status := _status(error):
        cause = f"the hub answered with status {status}"
    elif isinstance(error, errors.OfflineModeIsEnabled):
        cause = "HF_HUB_OFFLINE is set"
    else:
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return HubUnavailableError(
        f"{hub_id} is not a local path or in the cache, and downloading it failed: {cause}. "
        f"{advice}."
    )
