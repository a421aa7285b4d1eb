"""Fetching a model into the Hugging Face cache, which other programs share."""

import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import logging as hub_logging

from perdure.models.local.folder import check_folder, needed_files, show_size
from perdure.models.local.job import Job
from perdure.models.local.progress import waiting
from perdure.models.local.template import ChatTemplate
from perdure.types.errors import ModelError, describe

_CONNECT_SECONDS = 30


def download(name: str, job: Job) -> Path:
    """The model's folder. One that is already whole is used without asking the network."""
    with _explained(name):
        if isinstance(config := hub.try_to_load_from_cache(name, "config.json"), str):
            with suppress(ModelError):
                check_folder(name, Path(config).parent)
                return Path(config).parent

        hub.model_info(name, timeout=_CONNECT_SECONDS)  # fails at once, where the other calls retry for 20 seconds
        sizes = {file.path: file.size for file in hub.list_repo_tree(name) if isinstance(file, hub.RepoFile)}
        settings, weights = needed_files(name, sizes)
        size = sum(sizes[file] for file in settings + weights if not hub.try_to_load_from_cache(name, file))
        require_space(Path(constants.HF_HUB_CACHE), size, f"download {name}", "HF_HOME")

        with waiting(f"Downloading {name} ({show_size(size)}), once only.", size) as advance:
            bar = _bar_class(advance, job)
            # The settings come first, so that a model that cannot chat is refused before its weights are fetched.
            for file in settings:
                folder = Path(hub.hf_hub_download(name, file, tqdm_class=bar)).parent
            ChatTemplate.of(name, folder)
            for file in weights:
                hub.hf_hub_download(name, file, revision=folder.name, tqdm_class=bar)
        return folder


def require_space(folder: Path, size: int, purpose: str, variable: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if (free := shutil.disk_usage(folder).free) < size:
        raise ModelError(
            f"Not enough disk space to {purpose}: it needs {show_size(size)} and {folder} has {show_size(free)}. "
            f"Free some, or point {variable} at another disk."
        )


def _bar_class(advance: Callable[[int], None], job: Job) -> Any:
    """As much of tqdm as the hub's client uses, feeding one bar for all files."""

    class Bar:
        def __init__(self, **options: Any) -> None:
            self.update(options.get("initial", 0))

        def __enter__(self) -> Self:
            return self

        def __exit__(self, *error: object) -> None:
            pass

        def update(self, size: int) -> None:
            job.check()
            advance(size)

        def ignore(self, *args: object, **kwargs: object) -> None:
            pass

        close = update_transfer = set_postfix_str = set_transfer_postfix_str = ignore

    return Bar


@contextmanager
def _explained(name: str) -> Iterator[None]:
    """Turn the client's warnings and many-line errors into one line."""
    logger = hub_logging.get_logger()  # importing it sets the level, which must not happen later
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(_explain(name, error)) from error
    finally:
        logger.setLevel(level)


def _explain(name: str, error: Exception) -> str:
    if isinstance(error, errors.HFValidationError):
        return f"{name!r} is neither a folder nor a Hugging Face name, which has the form OWNER/MODEL."
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated. Accept its terms on Hugging Face, and set HF_TOKEN."
    if isinstance(error, errors.HfHubHTTPError):
        if (status := error.response.status_code) in (401, 403, 404):
            return (
                f"{name} is not a folder, and Hugging Face does not offer it (HTTP {status}). "
                "Check the name, or set HF_TOKEN if the model is private."
            )
        return f"Hugging Face answered HTTP {status} for {name}. Try again later."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{name} has not been downloaded, and HF_HUB_OFFLINE forbids it. Unset that, or name a model folder."
    if isinstance(error, OSError) and error.strerror and not isinstance(error, ConnectionError):
        return f"Cannot save {name} in {constants.HF_HUB_CACHE}: {error.strerror}. Point HF_HOME at another folder."
    cause = describe(error).splitlines()[0].rstrip(".")
    return f"Cannot download {name} ({cause}). Check the network connection, or name a model folder."
