"""What is stored of a profiled trial: a trace for Perfetto, which also carries the trial's findings and lines."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import pandas as pd
import pyarrow as pa

from scalesweep.analysis.diagnosis import causes, lines
from scalesweep.analysis.diagnosis.remedies import REMEDIES
from scalesweep.analysis.record.folder import Folder
from scalesweep.analysis.record.schema import FINDINGS_SCHEMA, LINES_SCHEMA, Row
from scalesweep.analysis.record.store import Store
from scalesweep.trainables.vocabulary.secrets import redact

FINDINGS, LINES = "findings.parquet", "lines.parquet"
LANES = ("line", "operator", "card")


def trace_name(trial: str) -> str:
    return f"traces/{trial}.json"


def examine(row: Row, by_rank: Mapping[int, Any], steps: pd.DataFrame) -> dict[str, Any]:
    """The content of a trial's trace. `steps` are the first rank's."""
    for profile in by_rank.values():
        for texts in profile["source"].values():
            texts.update({line: redact(text) for line, text in texts.items()})
    shared = {rank: lines.breakdown(profile, row) for rank, profile in by_rank.items()}

    def placed(each: dict[Any, Any]) -> dict[str, Any]:
        each = {name: None if pd.isna(value) else value for name, value in each.items()}
        code = causes.code_of(by_rank.get(each["rank"]), each["file"], each["line"])
        return each | {
            "point": row["point"],
            "trial": row["trial"],
            "code": code,
            "line": each["line"] and int(each["line"]),
        }

    found = causes.find(shared, by_rank, row, steps)
    shown = found[0].rank if found and found[0].rank in by_rank else min(by_rank)
    events: list[dict[str, Any]] = []
    for rank, profile in by_rank.items():
        events.append({"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}})
        for number, lane in enumerate(LANES, 1):
            events.append(
                {"ph": "M", "name": "thread_name", "pid": rank, "tid": 10 * rank + number, "args": {"name": lane}}
            )
        for lane, name, start, ms in sorted(profile["spans"], key=lambda span: span[2]):
            where = {"pid": rank, "tid": 10 * rank + LANES.index(lane) + 1, "cat": lane}
            events.append({"ph": "X", "name": name[:200], "ts": 1000 * start, "dur": 1000 * ms} | where)
    ours = {
        "findings": [placed(asdict(cause) | {"fix": REMEDIES[cause.kind].fix}) for cause in found],
        "lines": [placed(each | {"rank": rank}) for rank in shared for each in shared[rank].to_dict("records")],
        "rank": shown,
        "sites": by_rank[shown]["sites"],
        "source": by_rank[shown]["source"],
    }
    return {"traceEvents": events, "metadata": {"scalesweep": ours}}


def headline(trace: dict[str, Any]) -> str | None:
    for first in trace["metadata"]["scalesweep"]["findings"]:
        return f"{first['kind']} at {first['file']}:{first['line']}" if first["file"] else str(first["kind"])
    return None


def read_trace(folder: Folder, trial: str) -> dict[str, Any]:
    with folder.reading(trace_name(trial), "Restore it, or delete it: only that point's lines are then lost."):
        trace = dict(json.loads(folder.read(trace_name(trial))))
        return trace | trace["metadata"]["scalesweep"]


def gather(store: Store) -> tuple[pa.Table, pa.Table]:
    """Findings and lines, from the latest profiled trial of each point."""
    stored = set(store.folder.names("traces"))
    rows = [row for row in store.rows.values() if row.get("profile_s") and trace_name(row["trial"]) in stored]
    latest = {row["point"]: row["trial"] for row in sorted(rows, key=lambda row: row["started_at_s"])}
    found: list[Any] = []
    shared: list[Any] = []
    for trial in latest.values():
        trace = read_trace(store.folder, trial)
        found += trace["findings"]
        shared += trace["lines"]
    return pa.Table.from_pylist(found, FINDINGS_SCHEMA), pa.Table.from_pylist(shared, LINES_SCHEMA)
