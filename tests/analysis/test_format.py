"""format-1/ is the resnet50 study as it ran on an H100. Never rewrite it: users hold files like these."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from scalesweep.analysis import load
from scalesweep.analysis.record.folder import Folder
from scalesweep.analysis.record.store import Store

STORED = Path(__file__).with_name("format-1")


def test_the_summary_still_has_every_column_and_the_same_figures():
    then, now = pd.read_parquet(STORED / "summary.parquet"), load(STORED)
    assert set(then.columns) <= set(now.columns)
    assert now["status"].value_counts().to_dict() == {"skipped": 27, "ok": 8, "oom": 1}
    assert now["samples_per_s"].tolist() == pytest.approx(then["samples_per_s"].tolist(), nan_ok=True)


@pytest.mark.parametrize("name", ["trials.parquet", "steps.parquet"])
def test_writing_to_the_folder_again_loses_nothing(tmp_path, name):
    Store.open(Folder(shutil.copytree(STORED, tmp_path / "copy"))).merge()
    then = pd.read_parquet(STORED / name)
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "copy" / name)[then.columns], then)


def test_a_released_script_sweep_keeps_its_rates_and_claims_no_part_that_it_did_not_measure():
    stored = STORED.with_name("format-1-script")
    then, now = pd.read_parquet(stored / "summary.parquet"), load(stored).set_index("gpus")
    kept = ["samples_per_s", "input_ms", "compute_ms"]
    assert now[kept].to_numpy() == pytest.approx(then[kept].to_numpy())
    assert now["transfer_ms"].isna().all() and pd.isna(now.loc[2, "communication_ms"])
