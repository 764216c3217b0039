"""Tagging texts with any number of labels: BEMPS against random picks.

    python examples/multi_label.py FILE

FILE is a table with the columns text and label, and labels such as "card|lost". The banking part of
NLU++ (Casanueva et al. 2022) and GoEmotions (Demszky et al. 2020) are public data of this kind.
"""

import argparse

from modal_bemps import FewShotCommittee
from modal_bemps.experiments import read_dataset, run_experiment, write_report

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file")
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--batch", type=int, default=50, help="labels per round")
args = parser.parse_args()

data = {"tags": read_dataset(args.file, multi_label=True, pool_size=2500)}
protocol = {"seeds": range(3), "n_rounds": args.rounds, "batch_size": args.batch}
results = run_experiment(
    "runs/multi_label", data, FewShotCommittee(), ["coremse", "random"], **protocol
)
print(results.pivot_table("f1_micro", "n_labels", "strategy").round(3))
print(write_report("runs/multi_label"))
