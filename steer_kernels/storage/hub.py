"""Downloads from and uploads to the Hugging Face Hub. The module imports no torch."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from steer_kernels.errors import InputError
from steer_kernels.storage.formats import VECTOR_SUFFIXES, find_sae_weights
from steer_kernels.storage.reading import StrPath, truncate_repr
from steer_kernels.values.model_info import ModelInfo

if TYPE_CHECKING:
    from huggingface_hub.utils import HfUri

VECTOR_FILE_NAME = "vector.safetensors"

_CARD_FILE_NAME = "README.md"
_SCHEME = re.compile(r"hf://?")  # pathlib collapses the two slashes
_LOADABLE_SUFFIXES = (*VECTOR_SUFFIXES, ".svec", ".npy", ".npz", ".pt")
_MAX_LISTED_FILES = 5


def is_hub_path(path: StrPath) -> bool:
    """Return whether `path` starts with hf://."""
    return bool(_SCHEME.match(str(path)))


def is_repo_id(name: str) -> bool:
    """Return whether `name` has the syntax of a repository id, which a relative path can have too."""
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name, re.ASCII))


def is_hub_model(model: ModelInfo) -> bool:
    """Return whether `model.id` is known to name a repository. A request could leak a local path."""
    from huggingface_hub import try_to_load_from_cache

    if not model.id or not is_repo_id(model.id):
        return False
    with suppress(ValueError):  # the client rejects more ids than `is_repo_id`
        return bool(model.revision) or isinstance(try_to_load_from_cache(model.id, "config.json"), str)
    return False


def resolve_vector_path(path: StrPath, is_sae: bool = False) -> StrPath:
    """Return the local file of a vector or an SAE. An hf:// path is downloaded into the client's cache."""
    if not is_hub_path(path):
        return find_sae_weights(path)
    from huggingface_hub import HfApi, errors

    uri, api = _parse_uri(str(path)), HfApi()
    name = PurePosixPath(uri.path_in_repo or VECTOR_FILE_NAME)
    download = partial(api.hf_hub_download, uri.id, repo_type=uri.type, revision=uri.revision)
    with _wrap_hub_errors(f"cannot load {format_uri(uri)}"):
        try:
            file = download(str(name))
        except errors.RemoteEntryNotFoundError as error:
            names = api.list_repo_files(uri.id, repo_type=uri.type, revision=uri.revision)
            loadable = [n for n in names if n.endswith(_LOADABLE_SUFFIXES)]
            listed = ([n for n in loadable if n.startswith(f"{name}/")] or loadable)[:_MAX_LISTED_FILES]
            remedy = f"; name a file such as {', '.join(map(truncate_repr, listed))}" if listed else ""
            raise ValueError(f"the repository has no file {name}{remedy}") from error
        if is_sae:  # its configuration names the layer
            from steer_kernels.storage.sae import list_config_files

            for config_file in list_config_files(name):
                with suppress(errors.EntryNotFoundError):
                    download(str(config_file))
    return str(file)


def parse_destination(repo_id: str) -> "HfUri":
    """Parse "owner/name[@branch]", with or without hf://."""
    uri = _parse_uri(str(repo_id))
    if uri.type != "model" or uri.path_in_repo:
        raise InputError(f'cannot upload to {format_uri(uri)}: expected "owner/name" or "owner/name@branch"')
    return uri


def format_uri(uri: "HfUri") -> str:
    """Return the hf:// path without the default repository type."""
    return uri.to_uri().replace("hf://models/", "hf://", 1)


def upload_vector(
    file: Path, build_card: Callable[[str], str], uri: "HfUri", private: bool, token: str | None
) -> str:
    """Commit `file` and the result of `build_card(previous card)`. Return the commit's hf:// path."""
    from huggingface_hub import CommitOperationAdd, HfApi

    api = HfApi(token=token)
    with _wrap_hub_errors(f"cannot upload to {format_uri(uri)}"):
        api.create_repo(uri.id, private=private, exist_ok=True)
        info = api.model_info(uri.id)
        if info.private != private:  # `create_repo` ignores `private` for an existing repository
            raise ValueError(
                "the repository is public; to publish the vector, pass private=False, or --public"
                if private
                else "the repository is private; make it public in its settings, or upload with private=True"
            )
        if uri.revision:
            api.create_branch(uri.id, branch=uri.revision, exist_ok=True)
            info = api.model_info(uri.id, revision=uri.revision)
        previous_card = ""
        if any(sibling.rfilename == _CARD_FILE_NAME for sibling in info.siblings or ()):
            card_file = api.hf_hub_download(uri.id, _CARD_FILE_NAME, revision=info.sha)
            previous_card = Path(card_file).read_text(encoding="utf-8")
        operations = [
            CommitOperationAdd(VECTOR_FILE_NAME, file),
            CommitOperationAdd(_CARD_FILE_NAME, build_card(previous_card).encode()),
        ]
        commit = api.create_commit(
            uri.id,
            operations,
            commit_message="Upload a steering vector",
            revision=uri.revision,
            parent_commit=info.sha,  # fails if the card has changed since it was read
        )
    return f"hf://{uri.id}@{commit.oid}"


def _parse_uri(path: str) -> "HfUri":
    from huggingface_hub import errors, parse_hf_uri

    path = f"hf://{_SCHEME.sub('', path, count=1)}"
    with suppress(errors.HfUriError):
        if (uri := parse_hf_uri(path)).is_repo:
            return uri
    raise InputError(f"{truncate_repr(path)} is not a Hub path; expected hf://owner/name[@revision][/file]")


@contextmanager
def _wrap_hub_errors(prefix: str) -> Iterator[None]:
    """Convert the client's exceptions to an InputError of one line, with the remedy."""
    from huggingface_hub import errors

    try:
        yield
    except Exception as error:  # the transport's exception classes depend on the client's version
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        login = "log in with `hf auth login` or set HF_TOKEN"
        if isinstance(error, errors.GatedRepoError):
            reason = f"the repository is gated; accept its terms on its page, then {login}"
        elif isinstance(error, errors.RevisionNotFoundError):
            reason = "the repository has no such branch, tag or commit"
        elif isinstance(error, errors.RepositoryNotFoundError):
            reason = f"there is no such repository that your token can access; if it is private, {login}"
        elif status in (401, 403):
            reason = f"your token is missing, invalid or lacks permission (HTTP {status}); {login}"
        elif isinstance(error, errors.LocalEntryNotFoundError):
            reason = "it is not in the cache, and the Hub is unreachable or denies access"
        else:
            reason = " ".join(str(error).split()) or type(error).__name__
        raise InputError(f"{prefix}: {reason}") from error
