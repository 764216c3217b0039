"""One round in each mode: fit on 276 labels, then query 50 from the other 8,254 texts.

    python benchmarks/rounds.py                       # no network: random weights and texts
    python benchmarks/rounds.py --data sst5.csv --model distilbert/distilbert-base-uncased

The baseline is the paper's recipe written plainly: five whole models, every text padded to 128
tokens. It is timed on a slice and scaled, and on a CPU so is our own "all" mode. Fine-tuned
modes and the baseline run the same number of epochs, with early stopping out of play.
"""

import argparse
import dataclasses
import tempfile
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from measure import in_new_process, median_seconds, print_machine, report, seconds_and_gb, timed
from sklearn.linear_model import LogisticRegression
from synthetic import sentences, write_model
from threadpoolctl import threadpool_limits

from modal_bemps import TextCommittee, bemps_coremse
from modal_bemps.networks.recipes import Recipe

LABELS, TRAINING, MEMBERS, EPOCHS = 276, 207, 5, 8
ON_GPU = torch.cuda.is_available()
SLICE = 16 * (12 if ON_GPU else 2)


@dataclasses.dataclass
class Task:
    model: str
    texts: list[str]
    labels: np.ndarray
    cache_dir: str | None

    @property
    def pool(self) -> list[str]:
        return self.texts[LABELS:]

    def fit(self, **options: object) -> TextCommittee:
        committee = TextCommittee(self.model, cache_dir=self.cache_dir, random_state=0, **options)
        return committee.fit(self.texts[:LABELS], self.labels[:LABELS])

    def fit_all_epochs(self, epochs: int = EPOCHS, **options: object) -> TextCommittee:
        def patient(*arguments: Any, **settings: Any) -> Recipe:
            return Recipe(*arguments, **settings | {"patience": epochs})

        with patch("modal_bemps.networks.recipes.Recipe", patient):
            return self.fit(max_epochs=epochs, **options)

    def query(self, committee: TextCommittee) -> None:
        bemps_coremse(committee, self.pool, 50)


def plain_round(task: Task) -> float:
    """Seconds per text in training and in inference, scaled. Scoring is left out, in its favour."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    device = "cuda" if ON_GPU else "cpu"
    model = AutoModelForSequenceClassification.from_pretrained(task.model, num_labels=5).to(device)
    tokenizer = AutoTokenizer.from_pretrained(task.model)
    tokenize = partial(tokenizer, padding="max_length", truncation=True, max_length=128)
    optimiser = torch.optim.AdamW(model.parameters(), lr=2e-5)
    batches = [
        torch.tensor(tokenize(task.texts[at : at + 16])["input_ids"], device=device)
        for at in range(0, SLICE, 16)
    ]

    def train() -> None:
        for ids in batches:
            optimiser.zero_grad()
            model.train()(ids, ids != tokenizer.pad_token_id, labels=ids[:, 1] % 5).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimiser.step()

    @torch.no_grad()
    def infer() -> None:
        for ids in batches:
            model.eval()(ids, ids != tokenizer.pad_token_id).logits.softmax(-1).cpu()

    training, inference = (median_seconds(step, 1) / SLICE for step in (train, infer))
    inferred = EPOCHS * (LABELS - TRAINING) + len(task.pool)
    return MEMBERS * (EPOCHS * TRAINING * training + inferred * inference)


def all_layers_round(task: Task) -> float:
    if ON_GPU:
        return median_seconds(lambda: task.query(task.fit_all_epochs(trainable_layers="all")), 1)
    # One member, one epoch, 512 texts. The fit's set-up is thus counted once per epoch.
    fitted: list[TextCommittee] = []
    task.fit(trainable_layers=0)._mode.encoder.model.encoder(torch.device("cpu"))
    epoch = timed(
        lambda: fitted.append(task.fit_all_epochs(1, trainable_layers="all", n_members=1))
    )
    votes = timed(lambda: fitted[0].vote_proba(task.pool[:512]))
    return MEMBERS * (EPOCHS * epoch + votes * len(task.pool) / 512)


def warm(task: Task, layers: int) -> None:
    task.fit(trainable_layers=layers, n_members=1, max_epochs=1).predict(task.texts)


def top_layer(task: Task, plain: float) -> None:
    warm(task, 1)
    fitted: list[TextCommittee] = []
    training = timed(lambda: fitted.append(task.fit_all_epochs(trainable_layers=1)))
    ours = training + timed(lambda: task.query(fitted[0]))
    report("One layer", f"{ours:.1f} s ({training:.1f} s training): {plain / ours:.1f}x")
    options = {"trainable_layers": 1, "n_members": 1, "n_dropout": MEMBERS}
    one = timed(lambda: fitted.append(task.fit_all_epochs(**options)))
    ours = one + timed(lambda: task.query(fitted[1]))
    report("One layer, MC dropout", f"{ours:.1f} s; {training / one:.1f}x less training")


def frozen(task: Task) -> None:
    warm(task, 0)
    X = torch.cat([*task.fit(trainable_layers=0)._mode.embeddings(task.texts)]).numpy()
    rng = np.random.default_rng(0)
    shares = [rng.permutation(LABELS)[:TRAINING] for _ in range(MEMBERS)]

    def regressions() -> None:
        for rows in shares:
            LogisticRegression().fit(X[rows], task.labels[rows]).predict_proba(X[LABELS:])

    # At this size their thread pools can fight each other, so they get their better setting.
    with threadpool_limits(1):
        peer = median_seconds(regressions)
    peer = min(peer, timed(regressions))
    ours = median_seconds(lambda: task.query(task.fit(trainable_layers=0)))
    result = (
        f"{ours:.2f} s, five logistic regressions {peer:.2f} s: {ours / peer:.1f} of their time"
    )
    report("Frozen", result)


def memory(task: Task, layers: int | str) -> float:
    """A round's rise in resident memory, in a new process that finds the features on disk."""
    pool = task.pool[:64] if layers == "all" else task.pool
    options = {"max_epochs": 1, "trainable_layers": layers}
    if layers == "all":  # Five whole models, but few rows: the rows are not what takes memory.
        task = dataclasses.replace(task, texts=task.texts[:22], labels=task.labels[:22])
    return seconds_and_gb(lambda: bemps_coremse(task.fit(**options), pool, 50))[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a CSV file with columns text and label")
    parser.add_argument("--model", help="a pretrained DistilBERT, whose features stay cached")
    args = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        task = Task(args.model or folder, sentences(8530), np.arange(8530) % 5, folder)
        if args.model:
            task.cache_dir = None
        else:
            write_model(folder)
        if args.data:
            table = pd.read_csv(args.data, keep_default_na=False)
            task.texts, task.labels = table.text.tolist(), table.label.to_numpy()
        plain = plain_round(task)
        report(f"The plain recipe, scaled from {SLICE} texts", f"{plain:.1f} s")
        ours = all_layers_round(task)
        name = "All layers" if ON_GPU else "All layers, scaled from 1 epoch, 512 texts"
        report(name, f"{ours:.1f} s: {plain / ours:.1f}x")
        top_layer(task, plain)
        frozen(task)
        for layers in (0, 1, "all"):
            report(
                f"Memory, trainable_layers={layers}",
                f"{in_new_process(memory, task, layers):.2f} GB",
            )


if __name__ == "__main__":
    main()
