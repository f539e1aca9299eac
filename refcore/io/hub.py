"""Pretrained files, from a local directory or the Hugging Face hub."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors
from safetensors.torch import load_file
from torch import Tensor

from refcore.errors import InputError, summarize_error

_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LOG_IN = "run `hf auth login` or set HF_TOKEN"
_USE_PULLED_MODEL = "use a directory written by `ppgn models pull`"

# Behind a mirror, HF_HUB_ETAG_TIMEOUT may be set to decades. httpcore2 2.19 passes it to epoll, which
# overflows at 2**31 ms, so every download fails. timm and transformers read the same constant.
_MAX_TIMEOUT_SECONDS = 2**31 // 1000
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)


def fetch_file(repository: str, name: str, revision: str | None = None) -> Path:
    """A cached file is not revalidated, unless `revision` names a branch or tag."""
    if Path(repository).is_dir():
        return Path(repository, name)
    try:
        cached = huggingface_hub.try_to_load_from_cache(repository, name, revision=revision)
        if isinstance(cached, str) and revision is None:
            return Path(cached)
        return Path(huggingface_hub.hf_hub_download(repository, name, revision=revision))
    except Exception as error:  # the hub's errors and its HTTP client's share no other base
        raise InputError(
            f"cannot download {name} of {repository}: {_describe_failure(error, revision)}"
        ) from error


def _describe_failure(error: Exception, revision: str | None) -> str:
    if getattr(error, "errno", None) in _DISK_FULL_ERRNOS or "No space left" in str(error):
        return (
            f"there is no room on the disk; free space in {constants.HF_HUB_CACHE}, "
            "or set HF_HOME to another directory"
        )
    # The hub reports most failures as a file that is missing from the cache.
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
    status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else 0
    match cause:
        case errors.GatedRepoError():
            return f"the model is gated; request access on its page, then {_LOG_IN}"
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return f"the model does not exist or is private; check the name, or {_LOG_IN}"
        case errors.RevisionNotFoundError():
            return f"the revision {revision!r} does not exist; check the branch, tag or commit"
        case errors.RemoteEntryNotFoundError():
            return "the repository has no such file; check that it is the right kind of model"
        case errors.DisabledRepoError():
            return "the hub has disabled the model; choose another"
        case errors.OfflineModeIsEnabled():
            return f"it is not cached and HF_HUB_OFFLINE is set; unset it, or {_USE_PULLED_MODEL}"
        case _ if status == 429:
            return f"the hub's rate limit is reached (HTTP 429); retry later, or {_LOG_IN}"
        case _ if status in (401, 403):
            return f"the hub denied access (HTTP {status}); with a valid token, {_LOG_IN}"
        case _ if status:
            return f"the hub returned HTTP {status}; retry later, or {_USE_PULLED_MODEL}"
        case PermissionError():
            return f"{cause.filename} is not writable; set HF_HOME to another directory"
    return f"{summarize_error(cause or error)}; check the network, or {_USE_PULLED_MODEL}"


def read_tensors(path: Path) -> dict[str, Tensor]:
    with wrap_read_errors(path):
        return load_file(path)


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # exception types vary by library, and some raise `Exception`
        raise make_damaged_error(path, error) from error


def make_damaged_error(path: Path, error: Exception) -> InputError:
    return InputError(
        f"{path.resolve()} is missing or damaged ({summarize_error(error)}); "
        "delete it, then download or copy it again"
    )
