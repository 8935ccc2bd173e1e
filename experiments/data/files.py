"""Find a published file on disk, or download it."""

import os
from dataclasses import dataclass
from pathlib import Path

import pooch


def data_directory() -> Path:
    """`CIRCE_DATA_DIR` if it is set, and otherwise the user's cache."""
    return Path(os.environ.get("CIRCE_DATA_DIR") or pooch.os_cache("circe_torch")).expanduser()


@dataclass(frozen=True)
class PublishedFile:
    """A file at `path` under the data directory, which its publisher serves at `url`."""

    path: str
    url: str
    checksum: str | None = None  # SHA-256, or "md5:..."
    mirrors: tuple[str, ...] = ()  # other addresses, tried in turn

    def fetch(self) -> Path:
        """Return the user's copy, plain or gzipped, downloading one if there is none.

        Only downloads are held to the checksum: a copy that the user put there is never replaced.
        """
        path = data_directory() / self.path
        for copy in (path, path.with_name(f"{path.name}.gz")):
            if copy.exists():
                return copy
        urls = self.url, *self.mirrors
        for url in urls:
            try:
                return Path(pooch.retrieve(url, self.checksum, path.name, path.parent))
            except (OSError, ValueError) as error:
                failure = error
        raise FileNotFoundError(
            f"{path.name} is missing and could not be downloaded ({failure}). Get it from "
            f"{' or '.join(urls)} and save it as {path}, or set CIRCE_DATA_DIR."
        ) from failure


def own_copy(path: str, description: str) -> Path:
    """Locate data that the user has to supply, at `path` or at `path` under the data directory."""
    for copy in (Path(path).expanduser(), data_directory() / path):
        if copy.exists():
            return copy
    raise FileNotFoundError(
        f"{description} is not downloaded for you. Put your copy at {data_directory() / path}, "
        "or name it with data.path."
    )
