"""CoreMSE under the four validation set-ups. The fixed set's 200 labels count in its curve."""

from pathlib import Path

from options import read_options

from modal_bemps.experiments import run_experiment, write_report

SETUPS = ["dynamic", "constant", "none", "fixed"]

if __name__ == "__main__":
    # The folder of batch_50.py, whose CoreMSE runs are this experiment's dynamic ones.
    options = read_options(__doc__, folder="runs/batch_50", datasets=["sst5"], rounds=10)
    run_experiment(strategies=["coremse"], validations=SETUPS, n_validation=200, **options)
    folder = Path(options["folder"])
    page = write_report(
        folder, output=folder / "validation", datasets=options["datasets"], strategies=["coremse"]
    )
    print(page)
