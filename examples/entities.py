"""Which strategy finds named entities from the fewest labelled words, on any CoNLL file."""

import argparse

import numpy as np

from modal_bemps import FewShotTagger, TokenCommittee, read_conll
from modal_bemps.experiments import Dataset, run_experiment, write_report

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file")
parser.add_argument("--word-column", type=int, default=0, help="counted from 0")
parser.add_argument("--tag-column", type=int, default=-1, help="by default the last")
parser.add_argument("--encoding", default="utf-8-sig")
parser.add_argument("--folder", default="runs/entities", help="results are kept and resumed here")
parser.add_argument("--model", help="a Hugging Face encoder")
parser.add_argument("--heads", action="store_true", help="use a frozen TokenCommittee")
parser.add_argument("--length-penalty", type=float, default=FewShotTagger().length_penalty)
parser.add_argument("--strategies", nargs="+", default=["coremse", "margin", "random"])
parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
parser.add_argument("--rounds", type=int, default=10)
parser.add_argument("--batch", type=int, default=25, help="sentences at the start and per round")
args = parser.parse_args()

try:
    documents = read_conll(args.file, args.word_column, args.tag_column, args.encoding)
except (OSError, ValueError) as error:
    parser.error(str(error))
# A document repeats its names, so whole documents are held out where the file marks enough.
if len(documents) < 10:
    documents = [[sentence] for document in documents for sentence in document]
held = np.random.default_rng(0).permutation(len(documents)) < len(documents) / 4
pool, test = (
    [sentence for at in np.flatnonzero(side) for sentence in documents[at]]
    for side in (~held, held)
)
if not pool:
    parser.error(f"{args.file} holds one sentence. An empty line must end each.")

tagger = FewShotTagger(args.model or "auto")
if args.heads:
    tagger = TokenCommittee(args.model or TokenCommittee().model, trainable_layers=0)
results = run_experiment(
    args.folder,
    {"entities": Dataset(*zip(*pool, strict=True), *zip(*test, strict=True))},
    tagger.set_params(length_penalty=args.length_penalty),
    args.strategies,
    seeds=args.seeds,
    n_start=args.batch,
    batch_size=args.batch,
    n_rounds=args.rounds,
)
last = results[results["round"] == args.rounds].rename(columns={"n_labels": "words"})
print(last.groupby("strategy").mean(numeric_only=True).filter(["words", "entity_f1", "accuracy"]))
print(write_report(args.folder))
