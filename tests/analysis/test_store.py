"""A folder that was downloaded twice holds parts that the head has since merged and replaced."""

import shutil
from dataclasses import replace

import pyarrow as pa
import pytest

from scalesweep.analysis import load
from scalesweep.analysis.record.folder import Folder
from scalesweep.analysis.record.schema import STEPS_SCHEMA
from scalesweep.analysis.record.store import Store
from support.made_up import store, trials


def add(to, row, step_ms):
    to.add(row, pa.Table.from_pylist([{"trial": row["trial"], "step_ms": step_ms}], STEPS_SCHEMA))


@pytest.mark.parametrize("is_restarted", [False, True])
def test_the_newer_trial_wins_over_a_part_of_the_first_download(is_restarted, tmp_path):
    (good,) = (each | {"trial": "a", "started_at_s": 2.0} for each in trials([100]))
    failed = good | {"status": "failed", "samples_per_s": None, "started_at_s": 1.0}
    head = store([failed], folder=tmp_path / "head")
    head.merge()
    add(head, failed | {"trial": "gone"} if is_restarted else failed, 1)
    shutil.copytree(tmp_path / "head", tmp_path / "laptop")
    if is_restarted:  # as after a sweep with nothing but failures, whose code was then mended
        head.rows.clear()
        head.manifest = replace(head.manifest, sweep_id="1" * 32)
    add(head, good, 2)
    head.merge()
    shutil.copytree(tmp_path / "head", tmp_path / "laptop", dirs_exist_ok=True)

    laptop = Store.open(Folder(tmp_path / "laptop"))
    assert list(load(tmp_path / "laptop")["status"]) == ["ok"] and list(laptop.rows) == ["a"]
    assert pa.concat_tables(laptop.steps())["step_ms"].to_pylist() == [2]
    laptop.merge()
    assert not list(tmp_path.glob("laptop/parts/*"))
