"""Simulated labelling: which strategy learns most from the fewest labels."""

from modal_bemps.experiments.datasets import Dataset, load_dataset, read_dataset
from modal_bemps.experiments.folder import read_results
from modal_bemps.experiments.report import write_report
from modal_bemps.experiments.runner import run_experiment

__all__ = [
    "Dataset",
    "load_dataset",
    "read_dataset",
    "read_results",
    "run_experiment",
    "write_report",
]
