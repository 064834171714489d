"""The loss curves that verified a recipe."""

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from scalesweep.analysis.record.folder import Folder
from scalesweep.analysis.record.schema import LOSSES_SCHEMA, Row
from scalesweep.analysis.record.store import Store

LOSSES = "losses.parquet"
AS_IT_IS = "as it is"  # the settings of the script's own curves


def losses(folder: Folder) -> pd.DataFrame:
    if not folder.has(LOSSES):
        return LOSSES_SCHEMA.empty_table().to_pandas()
    with folder.reading(LOSSES, "Delete it, and run `tune` again."):
        return pq.read_table(pa.BufferReader(folder.read(LOSSES))).to_pandas()


def add_losses(store: Store, row: Row, settings: str, seed: int, curve: list[float]) -> None:
    names = {"trial": row["trial"], "point": row["point"], "settings": settings, "seed": seed}
    new, old = pd.DataFrame(names | {"step": range(len(curve)), "loss": curve}), losses(store.folder)
    tables = [pa.table(part.to_dict("list"), LOSSES_SCHEMA) for part in (old[old["trial"] != row["trial"]], new)]
    store.write(LOSSES, pa.concat_tables(tables))
