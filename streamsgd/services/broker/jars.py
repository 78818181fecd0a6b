"""Maven artifacts, fetched once into the user's cache and held to our own checksums."""

import hashlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from filelock import FileLock
from platformdirs import user_cache_path

from streamsgd.errors import StreamsgdError

if TYPE_CHECKING:
    import httpx

_MIRROR_VARIABLE = "STREAMSGD_MAVEN_MIRROR"
_CACHE_VARIABLE = "STREAMSGD_CACHE_DIR"
_PARALLEL_DOWNLOADS = 8


@dataclass(frozen=True)
class Artifact:
    sha256: str
    path: str  # within a Maven repository

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def is_at(self, file: Path) -> bool:
        if not file.is_file():
            return False
        with file.open("rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest() == self.sha256


def kafka_jars() -> list[Path]:
    """The class path of an Apache Kafka broker."""
    listing = Path(__file__).with_name("kafka-jars.sha256").read_text()
    return fetch([Artifact(*line.split()) for line in listing.splitlines()], "Apache Kafka")


def fetch(artifacts: Sequence[Artifact], title: str) -> list[Path]:
    """The artifacts' files in the cache, downloaded first where absent or damaged."""
    cache = Path(os.environ.get(_CACHE_VARIABLE) or user_cache_path("streamsgd")).absolute()
    files = {artifact: cache / "maven" / artifact.name for artifact in artifacts}

    def missing() -> dict[Artifact, Path]:
        return {artifact: file for artifact, file in files.items() if not artifact.is_at(file)}

    try:
        if missing():
            (cache / "maven").mkdir(parents=True, exist_ok=True)
            with FileLock(cache / "maven.lock"):
                # Whoever held the lock may have fetched them meanwhile.
                if wanted := missing():
                    _download_all(wanted, title)
    except OSError as error:
        raise StreamsgdError(
            f"Cannot keep {title} in {cache}: {error.strerror}. "
            f"Make room there, or set {_CACHE_VARIABLE} to another directory."
        ) from error
    return list(files.values())


def _download_all(files: dict[Artifact, Path], title: str) -> None:
    # Imported here because a warm start needs none of them.
    import httpx
    from jgo.constants import MAVEN_CENTRAL_URL
    from rich.console import Console
    from rich.progress import Progress

    repository = (os.environ.get(_MIRROR_VARIABLE) or MAVEN_CENTRAL_URL).rstrip("/")
    with (
        httpx.Client(follow_redirects=True, timeout=httpx.Timeout(30, connect=10)) as client,
        Progress(console=Console(stderr=True)) as progress,
        ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool,
    ):
        task = progress.add_task(f"Fetching {title} (only this once)", total=len(files))

        def download(artifact: Artifact) -> None:
            _download(client, repository, artifact, files[artifact], advance)

        def advance(share: float) -> None:
            progress.advance(task, share)

        list(pool.map(download, files))
        progress.update(task, completed=len(files))


def _download(
    client: httpx.Client,
    repository: str,
    artifact: Artifact,
    file: Path,
    advance: Callable[[float], None],
) -> None:
    import httpx

    partial = file.with_name(file.name + ".part")
    try:
        with client.stream("GET", f"{repository}/{artifact.path}") as response:
            if response.is_error:
                raise _failure(artifact, repository, f"HTTP status {response.status_code}")
            size = int(response.headers.get("content-length", 0))
            with partial.open("wb") as out:
                for chunk in response.iter_bytes():
                    out.write(chunk)
                    advance(len(chunk) / size if size else 0)
        if not artifact.is_at(partial):
            raise _failure(artifact, repository, "its SHA-256 is not the expected one")
        partial.replace(file)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise _failure(artifact, repository, str(error) or type(error).__name__) from None
    finally:
        partial.unlink(missing_ok=True)


def _failure(artifact: Artifact, repository: str, cause: str) -> StreamsgdError:
    host = urlsplit(repository).hostname or "the mirror"  # the whole URL may hold a password
    return StreamsgdError(
        f"Cannot download {artifact.name} from {host}: {cause.rstrip('.')}. "
        f"Check the network, or set {_MIRROR_VARIABLE} to the URL of a Maven mirror."
    )
