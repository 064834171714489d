"""A folder on a local disk or in an object store, whose files appear whole or not at all."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.fs

from scalesweep.trainables.vocabulary.errors import InputError
from scalesweep.trainables.vocabulary.secrets import redact


def _impatient(uri: str) -> str:
    """Arrow would retry bad credentials for Google's store for 15 minutes."""
    if not uri.startswith(("gs://", "gcs://")) or "retry_limit_seconds" in uri:
        return uri
    return f"{uri}{'&' if '?' in uri else '?'}retry_limit_seconds=15"


class Folder:
    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.uri = os.fspath(location)
        if "://" in self.uri:
            try:
                self._fs, self.path = pyarrow.fs.FileSystem.from_uri(_impatient(self.uri))
            except (pa.ArrowException, OSError) as error:
                raise InputError(redact(f"{self.uri}: {error}. Check the address and your credentials.")) from None
            self.path = self.path.rstrip("/")
        else:
            self._fs = pyarrow.fs.LocalFileSystem()
            self.uri = self.path = str(Path(self.uri).expanduser().absolute())
        self.is_local = isinstance(self._fs, pyarrow.fs.LocalFileSystem)

    def __str__(self) -> str:
        return redact(self.uri)

    def has(self, name: str) -> bool:
        return bool(self._fs.get_file_info(f"{self.path}/{name}").is_file)

    def names(self, under: str) -> list[str]:
        """Empty files are left out: an earlier release could leave one when it was interrupted."""
        found = self._fs.get_file_info(pyarrow.fs.FileSelector(f"{self.path}/{under}", allow_not_found=True))
        return sorted(
            f"{under}/{file.base_name}" for file in found if file.is_file and file.size and file.base_name[0] != "."
        )

    def open(self, name: str) -> pa.NativeFile:
        return self._fs.open_input_file(f"{self.path}/{name}")

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return bytes(file.read())

    @contextlib.contextmanager
    def reading(self, name: str, remedy: str) -> Iterator[None]:
        """Names the file if the block cannot make sense of it."""
        try:
            yield
        except InputError:
            raise
        except (pa.ArrowException, OSError, ValueError, LookupError, TypeError) as error:
            raise InputError(redact(f"{self}/{name} cannot be read: {error}. {remedy}")) from None

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._fs.delete_file(f"{self.path}/{name}")

    def write(self, name: str, content: bytes) -> None:
        with self.replace(name) as file:
            file.write(content)

    @contextlib.contextmanager
    def replace(self, name: str) -> Iterator[pa.NativeFile]:
        """A stream whose content takes the place of `name` only if the block ends well."""
        if not self.is_local:
            # Azure empties a file as its stream opens, and S3 commits one that was cut short. A copy does neither.
            buffer = pa.BufferOutputStream()
            yield buffer
            remote = f"{self.path}/.upload-{uuid.uuid4().hex}"
            with self._fs.open_output_stream(remote) as upload:
                upload.write(buffer.getvalue())
            self._fs.copy_file(remote, f"{self.path}/{name}")
            self._fs.delete_file(remote)
            return
        target = Path(self.path, name)
        draft = target.with_name(f".{target.name}.{os.getpid()}")
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with pa.OSFile(str(draft), "wb") as file:
                yield file
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
