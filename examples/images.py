"""Which strategy learns handwritten digits from the fewest labels, over a frozen image encoder.

The digits and their labels are Alpaydin and Kaynak's (1998), as scikit-learn ships them. For your
own images, pass lists of file paths in place of the arrays.
"""

import argparse

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from modal_bemps import ImageCommittee
from modal_bemps.experiments import Dataset, run_experiment, write_report

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--folder", default="runs/images", help="results are kept and resumed here")
parser.add_argument("--model", default=ImageCommittee().model)
parser.add_argument("--images", type=int, default=1797, help="a third of them are for testing")
parser.add_argument(
    "--strategies", nargs="+", default=["cover", "coremse", "margin", "badge", "random"]
)
parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
parser.add_argument("--rounds", type=int, default=10)
parser.add_argument("--batch", type=int, default=20, help="labels at the start and per round")
args = parser.parse_args()

digits = load_digits()
images, labels = digits.images[: args.images] / 16, digits.target[: args.images]
X_pool, X_test, y_pool, y_test = train_test_split(images, labels, test_size=1 / 3, random_state=0)

results = run_experiment(
    args.folder,
    {"digits": Dataset(X_pool, y_pool, X_test, y_test, "Alpaydin and Kaynak 1998")},
    ImageCommittee(args.model),
    args.strategies,
    seeds=args.seeds,
    n_start=args.batch,
    batch_size=args.batch,
    n_rounds=args.rounds,
)
print(results[results["round"] == args.rounds].groupby("strategy").accuracy.mean())
print(write_report(args.folder))
