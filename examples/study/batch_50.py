"""Every strategy on four data sets, from 26 to 526 labels in batches of 50."""

from options import read_options

from modal_bemps.experiments import run_experiment, write_report

DATASETS = ["agnews", "pubmed", "imdb", "sst5"]
BASELINES = ["random", "entropy", "margin", "bald", "mocu", "wmocu", "badge", "alps"]

if __name__ == "__main__":
    options = read_options(__doc__, folder="runs/batch_50", datasets=DATASETS, rounds=10)
    run_experiment(strategies=["cover", "coremse", "corelog", *BASELINES], batch_size=50, **options)
    print(write_report(options["folder"], validations=["dynamic"]))
