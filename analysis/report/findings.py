"""Findings and lines, in words and tables."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from scalesweep.analysis.diagnosis.causes import OF_MEMORY, PAUSES
from scalesweep.analysis.record.profiles import read_trace, trace_name
from scalesweep.analysis.record.store import Store
from scalesweep.analysis.report import digits
from scalesweep.analysis.stats.influence import labels, swept

_SAID, _LISTED, _ANNOTATED = 3, 200, 0.01


@dataclass(frozen=True)
class Focus:
    """The point whose lines the answer and the report show."""

    findings: pd.DataFrame
    lines: pd.DataFrame  # of one rank
    trace: str  # its file
    source: dict[str, dict[str, str]]
    events: pd.DataFrame

    @classmethod
    def of(cls, point: str | None, store: Store, findings: pd.DataFrame, lines: pd.DataFrame) -> "Focus | None":
        if (own := lines[lines["point"] == point]).empty:
            return None
        trace = read_trace(store.folder, trial := own["trial"].iloc[0])
        events = [each for each in trace["traceEvents"] if each["ph"] == "X" and each["pid"] == trace["rank"]]
        return cls(
            findings[findings["point"] == point],
            own[own["rank"] == trace["rank"]],
            trace_name(trial),
            trace["source"],
            pd.DataFrame(events, columns=["cat", "name", "ts", "dur"]),
        )

    def sentences(self) -> dict[str, str]:
        if self.findings.empty and (self.lines["place"] != "card").any():
            return {"Cause": "No line stands out."}
        said = list(self.findings.head(_SAID).itertuples())
        return {f"Cause {number}": _sentence(each) for number, each in enumerate(said, 1)}

    def annotated(self) -> dict[str, list[tuple[int, str, str, bool]]]:
        """By file: each shown line's number, share and text, and whether it is a cause."""
        shares = self.lines.groupby(["file", "line"])["share"].sum()
        causes = set(zip(self.findings["file"], self.findings["line"], strict=True))
        centres = causes | set(shares[shares >= _ANNOTATED].index)
        found = {
            file: [
                (line, digits.percent(shares.get((file, line))), texts[str(line)], (file, line) in causes)
                for line in sorted(map(int, texts))
                if any((file, near) in centres for near in range(line - 2, line + 3))
            ]
            for file, texts in self.source.items()
        }
        return {file: rows for file, rows in found.items() if rows}

    def on_card(self) -> pd.DataFrame:
        """The largest modules and operators, and the idle time."""
        card = self.lines[self.lines["place"] == "card"]
        if card.empty:
            return pd.DataFrame()
        idle = self.lines[self.lines["place"] != "card"]
        rows: list[Any] = [("idle", "waiting for the host", idle["ms"].sum(), idle["share"].sum())]
        modules = card["module"].map(lambda name: ".".join(name.split(".")[:3]), na_action="ignore")
        card = card.assign(module=modules, operator=card["call"])
        for by in ("module", "operator"):
            largest = card.groupby(by)[["ms", "share"]].sum().nlargest(10, "ms")
            rows += [(by, *each) for each in largest.itertuples()]
        cells = [(by, name, digits.number(ms), digits.percent(share)) for by, name, ms, share in rows]
        return pd.DataFrame(cells, columns=["by", "name", "ms", "of the step"])


def where(finding: Any) -> str:
    return finding.kind if pd.isna(finding.file) else f"{finding.file}:{finding.line:.0f}"


def _gain(finding: Any) -> str:
    if finding.kind in OF_MEMORY:
        return ""
    if pd.isna(finding.gain):
        return "possibly over 10x"
    return f"{finding.gain:.1f}x, measured" if finding.gain_measured else f"about {finding.gain:.1f}x without it"


def _sentence(finding: Any) -> str:
    whole = "the time" if finding.kind in PAUSES else "the step"
    cost = "memory" if finding.kind in OF_MEMORY else f"{digits.percent(finding.share)} of {whole}"
    text = f"{where(finding)}, {cost}"
    if pd.notna(finding.call):
        text += f", in {finding.call}"
    if finding.rank:
        text += f", on rank {finding.rank}"
    if pd.notna(finding.code):
        text += f": `{finding.code}`"
    parts: list[Any] = [f"{text}.", finding.detail, finding.fix, f"Gain: {gain}." if (gain := _gain(finding)) else None]
    return " ".join(part for part in parts if pd.notna(part))


def table(findings: pd.DataFrame, summary: pd.DataFrame) -> pd.DataFrame:
    """Of all points, the fastest point first."""
    names = dict(zip(summary["point"], labels(summary, swept(summary)), strict=True))
    order = {point: at for at, point in enumerate(names)}
    listed = findings.sort_values("point", key=lambda points: points.map(order), kind="stable").head(_LISTED)
    rows = [
        (names[each.point], each.kind, where(each), digits.percent(each.share), _gain(each), each.fix)
        for each in listed.itertuples()
    ]
    return pd.DataFrame(rows, columns=["point", "kind", "where", "share", "gain", "fix"])


def slower(lines: pd.DataFrame) -> pd.DataFrame:
    rows = [
        (each.settings, where(each), digits.number(each.ms_a), digits.number(each.ms_b), each.code)
        for each in lines.itertuples()
    ]
    return pd.DataFrame(rows, columns=["point", "slower line", "A ms", "B ms", "code"])
