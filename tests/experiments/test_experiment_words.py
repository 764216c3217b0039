"""Experiments on sentences: entity F1, and comparing at equal numbers of words."""

import pandas as pd
import pytest

from modal_bemps.experiments.comparison import at_equal_words, summarise, with_gain
from modal_bemps.labels.tags import entities, entity_f1


@pytest.mark.parametrize(
    "tags",
    [
        "B-PER I-PER B-PER O B-LOC B-ORG",
        "I-PER I-PER B-PER O I-LOC I-ORG",
        "B-PER E-PER S-PER O S-LOC S-ORG",
        "B-PER L-PER U-PER O U-LOC U-ORG",
        "B_PER I_PER B_PER O B_LOC B_ORG",
        "I-PER E-PER I-PER O LOC ORG",
    ],
)
def test_every_scheme_gives_the_same_entities(tags):
    expected = [("PER", 0, 2), ("PER", 2, 3), ("LOC", 4, 5), ("ORG", 5, 6)]
    assert list(entities(tags.split())) == expected


@pytest.mark.parametrize("tags", ["B I I O B", "B M E O S"])
def test_tags_need_no_type(tags):
    assert list(entities(tags.split())) == [("", 0, 3), ("", 4, 5)]


def test_span_type_and_sentence_must_all_be_right():
    truth = [["I-PER", "I-PER", "O"], [], ["I-LOC", "O", "I-ORG"], ["O"]]
    predicted = [["I-PER", "O", "O"], [], ["I-LOC", "O", "I-LOC"], ["I-LOC"]]
    assert entity_f1(truth, predicted) == pytest.approx(2 / (3 / 1 + 4 / 1))
    assert (entity_f1(truth, truth), entity_f1([["O"]], [["O"]])) == (1, 0)


def run(method, words, per_word):
    f1 = [per_word * count for count in words]
    table = pd.DataFrame({"round": range(3), "n_labels": words, "entity_f1": f1, "accuracy": 0.9})
    fixed = {"dataset": "d", "seed": 0, "n_extra_labels": 0, "fit_seconds": 0, "query_seconds": 0}
    return table.assign(method=method, picks=[[1]] * 3, **fixed)


def test_long_sentences_win_nothing_by_their_length():
    runs = [run("random", [10, 20, 50], 0.002), run("long", [10, 100, 300], 0.002)]
    rounds = at_equal_words(pd.concat([*runs, run("good", [10, 15, 90], 0.004)]))
    assert rounds.n_labels.tolist() == [10, 30, 50] * 3
    summary = summarise(with_gain(rounds, "random"), "random").set_index("method")
    assert summary.mean_gain[["long", "good"]].tolist() == pytest.approx([0, 0.08])
    assert summary.labels_to_match.tolist() == pytest.approx([50, 50, 25])


def test_runs_that_share_no_words_are_refused():
    with pytest.raises(ValueError, match="one starts at 40 and another ends at 30"):
        at_equal_words(pd.concat([run("a", [10, 20, 30], 0), run("b", [40, 50, 60], 0)]))
