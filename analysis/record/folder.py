"""A folder on a local disk or in an object store, whose files appear whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.fs

from scalesweep.vocabulary.errors import InputError, redact


class Folder:
    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.uri = os.fspath(location)
        if "://" in self.uri:
            try:
                self._fs, self.path = pyarrow.fs.FileSystem.from_uri(self.uri)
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
        found = self._fs.get_file_info(pyarrow.fs.FileSelector(f"{self.path}/{under}", allow_not_found=True))
        return sorted(f"{under}/{file.base_name}" for file in found if file.is_file and file.base_name[0] != ".")

    def open(self, name: str) -> pa.NativeFile:
        return self._fs.open_input_file(f"{self.path}/{name}")

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return bytes(file.read())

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
            # A stream would be committed on close even after an error, so upload in one piece.
            buffer = pa.BufferOutputStream()
            yield buffer
            with self._fs.open_output_stream(f"{self.path}/{name}") as upload:
                upload.write(buffer.getvalue())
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
