"""The manual's reference tables are the code's own declarations. A failure prints the table to paste."""

import re

import pytest

from scalesweep.analysis.diagnosis.causes import FIXES
from scalesweep.analysis.diagnosis.flags import FLAGS
from scalesweep.analysis.record import schema
from scalesweep.analysis.stats.summary import DERIVED
from scalesweep.sweeps.config import spec
from scalesweep.vocabulary.axes import AXES, spell
from support import ROOT


def axis_row(axis):
    values = {bool: "true, false", int: f"from {axis.minimum}", str: ", ".join(axis.choices) or "text"}[axis.kind]
    return f"| `{axis.name}` | {values} | {'' if axis.default is None else spell(axis.default)} | {axis.meaning} |"


TABLES = {"axes": "\n".join(map(axis_row, AXES.values()))}
TABLES["flags"] = "\n".join(f"| `{flag}` | {text} |" for flag, text in FLAGS.items())
TABLES["fixes"] = "\n".join(f"| `{kind}` | {text} |" for kind, text in FIXES.items())
GROUPS = ("IDENTITY", "FIGURES", "PROBES", "ENVIRONMENT", "TRIAL", "STEP", "LOSS", "FINDING")
OWN = {name: column for name, column in schema.LINE.items() if schema.FINDING.get(name) != column}
for group, columns in ({group: getattr(schema, group) for group in GROUPS} | {"DERIVED": DERIVED, "LINE": OWN}).items():
    TABLES[group.lower()] = "\n".join(f"| `{name}` | {meaning} |" for name, (_, meaning) in columns.items())
PAGES = {page: page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}


@pytest.mark.parametrize("name", TABLES)
def test_a_reference_table_is_current(name):
    assert any(f"--- |\n{TABLES[name]}\n\n" in text for text in PAGES.values()), f"\n{TABLES[name]}"


def test_every_key_of_a_sweep_file_is_described():
    text = PAGES[ROOT / "docs/sweeps.md"]
    assert [key for key in (*spec._File.model_fields, *spec._Measure.model_fields) if f"{key}`" not in text] == []


def test_links_lead_to_files():
    links = [page.parent / link for page, text in PAGES.items() for link in re.findall(r"\]\(([^):#]+)[)#]", text)]
    assert links and [link for link in links if not link.exists()] == []
