"""Predict a folder of Parquet files with a saved FewShotCommittee, on a Dask cluster."""

import argparse
from pathlib import Path

import dask.dataframe as dd
import pandas as pd
from distributed import Client, Worker, WorkerPlugin, get_worker

from modal_bemps import FewShotCommittee, clear_cache


class SavedModel(WorkerPlugin):
    """Loads the model once on each worker, also on those that join later."""

    name = "model"

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def setup(self, worker: Worker) -> None:
        self.model = FewShotCommittee.load(self.folder, cache_dir=False)


def with_predictions(partition: pd.DataFrame, column: str) -> pd.DataFrame:
    if partition.empty:
        return partition.assign(prediction=pd.Series(dtype="string"), confidence=0.0)
    model = get_worker().plugins[SavedModel.name].model
    rows = partition.fillna({column: ""})
    # A model that was fitted on a table also reads its weak labels and features.
    reads_table = model.text_column or model.weak_label_columns
    probabilities = model.predict_proba(rows if reads_table else rows[column])
    clear_cache(cache_dir=False)  # These rows will not come again.
    classes = pd.array(model.classes_[probabilities.argmax(1)].astype(str), dtype="string")
    return partition.assign(prediction=classes, confidence=probabilities.max(1))


def predict(client: Client, model: Path, source: Path, output: Path, column: str = "text") -> None:
    client.register_plugin(SavedModel(model.absolute()))
    rows = dd.read_parquet(source)
    columns = with_predictions(rows.head(0), column)
    rows.map_partitions(with_predictions, column, meta=columns).to_parquet(output)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder that every worker can read")
    parser.add_argument("source", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--text-column", default="text")
    parser.add_argument("--scheduler", help="its address; by default two local processes work")
    args = parser.parse_args()
    if args.output.exists():
        parser.error(f"{args.output} exists. Name a new folder.")
    local = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with Client(args.scheduler) if args.scheduler else Client(**local) as client:
        predict(client, args.model, args.source, args.output, args.text_column)
