"""The stored record of a sweep.

A finished trial goes to `parts/` at once, as one file. `merge` folds the parts into trials.parquet and steps.parquet,
and readers see both, so a killed driver loses nothing.
"""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from scalesweep.analysis.record.folder import Folder
from scalesweep.analysis.record.recipes import load_recipe
from scalesweep.analysis.record.schema import STEPS_SCHEMA, Row, trials_table
from scalesweep.analysis.stats.runs import Length
from scalesweep.trainables.vocabulary.errors import InputError
from scalesweep.trainables.vocabulary.recipe import FORMAT_VERSION, RECIPE, Recipe

TRIALS, SUMMARY, STEPS, REPORT = "trials.parquet", "summary.parquet", "steps.parquet", "report.html"
PREDICTIONS = "predictions.parquet"
_STEPS_REMEDY = "Restore it, or delete it: only the times of single steps are then lost."
_SWEEP = "sweep_id"  # in a part's row
_ROW_GROUP = 250_000


@dataclass(frozen=True)
class Manifest:
    """What holds for the whole sweep. It travels in each file's metadata."""

    name: str
    sweep_id: str
    workload: str = ""
    identity: Mapping[str, Any] = field(default_factory=dict)  # must match for more trials to join these
    swept: Sequence[str] = ()
    first_point: str | None = None
    price_per_gpu_hour: float | None = None
    epochs: float | None = None
    steps: int | None = None
    objective: str = "throughput"
    scripted: bool = False
    refined_at_s: float = 0  # when `measure` last changed; earlier trials that fall short of it run again
    tuned: bool = False  # the latest command was `tune`

    @property
    def length(self) -> Length:
        return Length(self.epochs, self.steps)

    def metadata(self) -> dict[str, str]:
        return {"scalesweep.format": str(FORMAT_VERSION), "scalesweep.sweep": json.dumps(asdict(self))}


class Store:
    def __init__(self, folder: Folder, manifest: Manifest, rows: dict[str, Row] | None = None) -> None:
        self.folder = folder
        self.manifest = manifest
        self.rows = rows or {}
        self._parts: set[str] = set()
        self._stale: set[str] = set()  # parts that a later trial has replaced, as a second download leaves them

    @staticmethod
    def check(folder: Folder) -> None:
        try:
            if not folder.has(TRIALS):
                raise InputError(f"{folder} holds no {TRIALS}. Give the folder that `scalesweep run` wrote.")
        except OSError as error:
            raise InputError(f"{folder} cannot be reached: {error}. Check the address and your credentials.") from None

    @classmethod
    def open(cls, folder: Folder) -> "Store":
        cls.check(folder)
        # List first: a merge that runs meanwhile deletes a part only after trials.parquet has its row.
        with folder.reading("parts", "Check the path."):
            parts = {name: part for name in folder.names("parts") if (part := read_part(folder, name))}
        with folder.reading(TRIALS, "Restore it, or run the sweep into a new folder."):
            table = pq.read_table(pa.BufferReader(folder.read(TRIALS)))
            metadata = table.schema.metadata or {}
            if b"scalesweep.format" not in metadata:
                raise InputError(f"{folder}/{TRIALS} was not written by scalesweep. Give another folder.")
            if int(metadata[b"scalesweep.format"]) > FORMAT_VERSION:
                raise InputError(f"{folder} was written by a newer scalesweep. Upgrade to open it.")
            saved = json.loads(metadata[b"scalesweep.sweep"])
            manifest = Manifest(**{key.name: saved[key.name] for key in fields(Manifest) if key.name in saved})
            store = cls(folder, manifest, {row["trial"]: row for row in table.to_pylist()})
        for name, (row, _) in parts.items():
            is_ours = row.pop(_SWEEP, manifest.sweep_id) == manifest.sweep_id
            began, merged = row["started_at_s"], store.rows.get(row["trial"], {}).get("started_at_s") or -math.inf
            (store._parts if is_ours and began >= merged else store._stale).add(name)
            if is_ours and began > merged:
                store.rows[row["trial"]] = row
        return store

    def recipe(self) -> Recipe | None:
        return load_recipe(self.folder) if self.manifest.tuned and self.folder.has(RECIPE) else None

    def trials(self) -> pd.DataFrame:
        nullable = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
        return trials_table(list(self.rows.values())).to_pandas(types_mapper=nullable.get)

    def add(self, row: Row, steps: pa.Table) -> str:
        """Stores a trial, in place of an earlier one of the same name. Returns the part's name."""
        name = f"parts/{row['trial']}.parquet"
        with self.folder.replace(name) as file:
            described = json.dumps(row | {_SWEEP: self.manifest.sweep_id})
            pq.write_table(steps.replace_schema_metadata({"scalesweep.trial": described}), file)
        self.rows[row["trial"]] = row
        self._parts.add(name)
        return name

    def steps(self) -> Iterator[pa.Table]:
        """All steps, a piece at a time. A trial's steps never span two pieces."""
        if self.folder.has(STEPS):
            newer = {name.removeprefix("parts/").removesuffix(".parquet") for name in self._parts}
            kept = pa.array(list(self.rows.keys() - newer), pa.string())
            with self.folder.reading(STEPS, _STEPS_REMEDY), self.folder.open(STEPS) as file:
                merged = pq.ParquetFile(file)
                for group in range(merged.num_row_groups):
                    table = merged.read_row_group(group)
                    yield table.filter(pc.is_in(table["trial"], kept)).cast(STEPS_SCHEMA)
        for name in sorted(self._parts):
            part = read_part(self.folder, name)
            if part and part[0]["trial"] in self.rows:
                yield part[1]

    def check_steps(self) -> None:
        """Raises now what `steps` would later."""
        if self.folder.has(STEPS):
            with self.folder.reading(STEPS, _STEPS_REMEDY), self.folder.open(STEPS) as file:
                pq.ParquetFile(file)

    def write(self, name: str, table: pa.Table) -> None:
        with self.folder.replace(name) as file:
            pq.write_table(table.replace_schema_metadata(self.manifest.metadata()), file)

    def write_trials(self) -> None:
        self.write(TRIALS, trials_table(list(self.rows.values())))

    def merge(self) -> None:
        schema = STEPS_SCHEMA.with_metadata(self.manifest.metadata())
        with self.folder.replace(STEPS) as file, pq.ParquetWriter(file, schema, compression="zstd") as writer:
            for table in _gather(self.steps()):
                writer.write_table(table, row_group_size=len(table))
        self.write_trials()
        for name in self._parts | self._stale:
            self.folder.delete(name)
        self._parts, self._stale = set(), set()


def read_part(folder: Folder, name: str) -> tuple[Row, pa.Table] | None:
    """A trial and its steps, or None if the part has been merged since it was listed."""
    with folder.reading(name, "Delete it, and its trial will run again."), contextlib.suppress(FileNotFoundError):
        table = pq.ParquetFile(pa.BufferReader(folder.read(name))).read(use_threads=False)
        return json.loads(table.schema.metadata[b"scalesweep.trial"]), table.replace_schema_metadata()
    return None


def _gather(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    held: list[pa.Table] = []
    count = 0
    for table in tables:
        held.append(table)
        count += len(table)
        if count >= _ROW_GROUP:
            yield pa.concat_tables(held)
            held, count = [], 0
    if count:
        yield pa.concat_tables(held)
