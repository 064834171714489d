"""The manual's reference tables are the code's own declarations. A failure prints the table to paste."""

import json
import re
import shlex
import shutil

import pytest

from scalesweep.analysis.diagnosis.flags import FLAGS
from scalesweep.analysis.diagnosis.remedies import REMEDIES
from scalesweep.analysis.record import schema
from scalesweep.analysis.stats.summary import DERIVED
from scalesweep.sweeps.config import freedom, spec
from scalesweep.trainables.vocabulary.axes import AXES, spell
from support import BRIEF, ROOT, empty_store, scalesweep


def axis_row(axis):
    values = {bool: "true, false", int: f"from {axis.minimum}", str: ", ".join(axis.choices) or "text"}[axis.kind]
    return f"| `{axis.name}` | {values} | {'' if axis.default is None else spell(axis.default)} | {axis.meaning} |"


TABLES = {"axes": "\n".join(map(axis_row, AXES.values()))}
TABLES["flags"] = "\n".join(f"| `{flag}` | {text} |" for flag, text in FLAGS.items())
TABLES["fixes"] = "\n".join(f"| `{kind}` | {remedy.fix} |" for kind, remedy in REMEDIES.items())
GROUPS = ("IDENTITY", "FIGURES", "PROBES", "ENVIRONMENT", "TRIAL", "STEP", "LOSS", "FINDING")
OWN = {name: column for name, column in schema.LINE.items() if schema.FINDING.get(name) != column}
for group, columns in ({group: getattr(schema, group) for group in GROUPS} | {"DERIVED": DERIVED, "LINE": OWN}).items():
    TABLES[group.lower()] = "\n".join(f"| `{name}` | {meaning} |" for name, (_, meaning) in columns.items())
PAGES = {page: page.read_text() for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"))}


@pytest.mark.parametrize("name", TABLES)
def test_a_reference_table_is_current(name):
    assert any(f"--- |\n{TABLES[name]}\n\n" in text for text in PAGES.values()), f"\n{TABLES[name]}"


def test_every_key_of_a_sweep_file_is_described():
    text = PAGES[ROOT / "docs/reference/sweeps.md"]
    assert [key for key in (*spec._File.model_fields, *spec._Measure.model_fields) if f"{key}`" not in text] == []


def test_links_lead_to_files():
    links = [page.parent / link for page, text in PAGES.items() for link in re.findall(r"\]\(([^):#]+)[)#]", text)]
    assert links and [link for link in links if not link.exists()] == []
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\(([^):#]*)#([^)]+)\)", text):
            headings = re.findall(r"^#+ (.*)", (page.parent / file).read_text() if file else text, re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], page


def test_the_walk_through_runs_and_names_the_line_that_it_shows(tmp_path):
    text = PAGES[ROOT / "docs/guide.md"]
    shutil.copy(ROOT / "examples/train.py", tmp_path), empty_store(tmp_path)
    brief = ["--set", "repeats=1", "--set", f"measure={json.dumps(BRIEF)}"]
    others = ",".join(lever for lever in freedom.LEVERS if lever != "cache")
    sooner = {"run": brief, "tune": [*brief, "--budget", "20m", "--set", f"forbid={others}"]}
    printed = []
    for line in "\n".join(re.findall(r"(?s)```sh\n(.*?)\n```", text)).splitlines():
        _, verb, *rest = shlex.split(line)
        ending = ["--epochs", "1"] if verb == "apply" else []
        rest = ["--set", "diagnose=false", *rest] if "--out" in rest else rest
        done = scalesweep(verb, *sooner.get(verb, []), *rest, *ending, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        printed.append(done.stdout + done.stderr)
    measured, predicted, tuned, applied, compared = printed
    assert re.search(r"Cause 1 +(train.py:\d+)", text)[1] in measured and "predicted" in predicted
    assert "keeps the dataset in memory" in tuned and "bf16" in compared
    assert applied.startswith("epoch 0") and "cache=host acted in 32 of them (100%)" in applied
