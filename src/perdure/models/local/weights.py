"""From a name to a folder that is ready to load: found, downloaded and quantised as needed."""

import hashlib
import os
import re
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from perdure.models.local.folder import check_folder, show_size
from perdure.models.local.job import Job
from perdure.models.local.progress import waiting
from perdure.models.local.worker import Worker

# Bytes of each format for a byte of 16-bit weights, rounded up.
QUANTISED_SHARE = {"Q4K": 0.35, "Q5K": 0.4, "Q6K": 0.45, "Q8_0": 0.55}
_USUAL = "Q6K"  # Q8_0 reads a prompt ten times slower on an x86 processor without VNNI
_SMALL_BYTES = 1_000_000_000  # below this, a model is faster as it is
_FORMAT = "uqff-0.9"  # changes with the mistralrs release that the `local` extra allows


@dataclass(frozen=True)
class Source:
    """Where weights come from, and how they are to be stored. Equal sources share one loaded copy."""

    location: str | Path  # a Hugging Face name, or a folder
    quantisation: str | None

    @classmethod
    def of(cls, name: str, quantisation: str | None) -> "Source":
        path = os.path.expanduser(name)
        if os.path.exists(path) or os.path.isabs(path) or name.startswith((".", "~")) or name.count("/") > 1:
            return cls(Path(os.path.realpath(path)), quantisation)
        return cls(name, quantisation)

    @property
    def shelf(self) -> Path:
        """The folder in the user's cache that holds this source's quantised weights."""
        from platformdirs import user_cache_path

        label = re.sub(r"[^\w.-]", "_", Path(self.location).name)[:60]
        key = _digest(str(self.location), _FORMAT)
        return user_cache_path("perdure", appauthor=False) / "models" / f"{label}-{self._format}-{key}"

    @property
    def _format(self) -> str:
        return _USUAL if self.quantisation == "auto" else str(self.quantisation)

    def known_folder(self) -> Path:
        """Where the model's settings are, if that can be said without the network. It may not exist."""
        return self.location if isinstance(self.location, Path) else self.shelf / "ready"

    def prepare(self, job: Job) -> Path:
        name = str(self.location)
        if isinstance(self.location, Path):
            folder = self.location
        elif self.known_folder().is_dir():
            return self.known_folder()
        else:
            from perdure.models.local.download import download

            folder = download(name, job)

        settings, weights = check_folder(name, folder)
        size = sum(path.stat().st_size for path in weights)
        if self.quantisation is None or (self.quantisation == "auto" and size < _SMALL_BYTES):
            return folder
        if isinstance(self.location, Path):  # a folder's files can change
            stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in settings + weights]
            target = self.shelf / _digest(*stamps)
        else:
            target = self.known_folder()
        if not target.is_dir():
            self._quantise(folder, target, settings, int(size * QUANTISED_SHARE[self._format]), job)
        return target

    def _quantise(self, folder: Path, target: Path, settings: list[Path], size: int, job: Job) -> None:
        from perdure.models.local.download import require_space
        from perdure.models.local.template import ChatTemplate

        name = str(self.location)
        ChatTemplate.of(name, folder)  # refuse now what would be refused after the wait
        require_space(target.parent, size, f"quantise {name}", "XDG_CACHE_HOME")
        with (
            waiting(f"Quantising {name} (about {show_size(size)}), once only. This takes a minute or so."),
            closing(Worker()) as worker,
        ):
            [_] = worker.run(
                job,
                f"Cannot quantise {name} into {target.parent}",
                "quantise",
                source=str(folder),
                target=str(target),
                quantisation=self._format,
                settings=[path.name for path in settings if "index" not in path.name],
            )


def _digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:12]
