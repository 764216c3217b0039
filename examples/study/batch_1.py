"""The strategies that score single rows on SST-5, one label at a time."""

from options import read_options

from modal_bemps.experiments import run_experiment, write_report

STRATEGIES = ["cover", "coremse", "corelog", "random", "entropy", "margin", "bald", "wmocu"]

if __name__ == "__main__":
    options = read_options(__doc__, folder="runs/batch_1", datasets=["sst5"], rounds=100)
    run_experiment(strategies=STRATEGIES, batch_size=1, **options)
    print(write_report(options["folder"]))
