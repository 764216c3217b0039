"""Several people take every action in any order, beside a plain model of what they have said."""

import copy
import itertools
import tempfile
from dataclasses import dataclass, field

import pandas as pd
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from modal_bemps import Campaign
from modal_bemps.campaign.session import OutOfDateError, Session

PEOPLE, IDS = ["Ann", "Bob", "Cy"], ["1", "2"]
people, ids, choices = st.sampled_from(PEOPLE), st.sampled_from(IDS), st.integers(0, 5)


@dataclass
class ModelRow:
    """Answers and the ruling are (person, class, note). A class is its first name."""

    answers: dict = field(default_factory=dict)
    ruling: tuple | None = None
    is_decision: bool = False
    keepers: dict = field(default_factory=dict)

    def counts(self):
        said = list(self.answers.values())
        return self.ruling or next(iter([each for each in said if each[1]] or said), None)

    def label(self):
        return self.counts() and self.counts()[1]

    def standing(self):
        said = dict(self.answers)
        if self.ruling and not (self.is_decision and said.get(self.ruling[0], (None, None))[1]):
            said[self.ruling[0]] = self.ruling
        return said | {who: each for who, each in self.keepers.items() if who not in said}

    def take(self, kind, said):
        before, (person, label, _) = self.label(), said
        is_own = kind == "change" and not self.ruling and person in self.answers
        if (kind == "remove" and self.ruling and self.ruling[1] == label) or kind == "clear":
            self.answers, self.ruling = {}, None
        elif kind == "remove":
            self.answers = {who: each for who, each in self.answers.items() if each[1] != label}
        elif kind == "keep" and label == before:
            self.keepers[person] = said
        elif kind == "answer" or (is_own and self.counts()[0] == person):
            if not self.answers.get(person, said)[1]:
                self.answers.pop(person, None)
            self.answers[person] = said
        else:
            self.ruling, self.is_decision = said, kind == "decide"
        if self.label() != before:
            self.keepers = {}


class Team(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.scratch = tempfile.TemporaryDirectory()
        table = pd.DataFrame({"text": ["x", "y"]})
        self.campaign = Campaign.create(self.scratch.name, table, classes=list("abcd"))
        self.sessions = {name: Session(self.campaign.folder, name) for name in PEOPLE}
        self.names = {name: name for name in "abcd"}
        self.events, self.undoable = [], {name: [] for name in PEOPLE}
        self.pages, self.n_entries, self.counter = {}, 0, itertools.count()
        self.ever_said, self.removed = set(), set()

    def teardown(self):
        self.scratch.cleanup()

    def rows(self):
        """Go through all that happened and was not undone, in the classes' latest names."""
        rows = {id: ModelRow() for id in IDS}
        for kind, id, person, name, note in filter(None, self.events):
            rows[id].take(kind, (person, name and self.names[name], note))
        return rows

    def a_class(self, choice):
        left = [first for first, name in self.names.items() if name not in self.removed]
        return left[choice % len(left)]

    def happened(self, *event):
        self.events.append(event)
        self.n_entries += 1
        self.ever_said.add(event[1:3])

    def exported(self):
        columns = ["label", "labelled_by", "label_note", "label_status"]
        table = self.campaign.export().reindex(columns=columns).astype(object)
        return table.where(table.notna(), None).to_numpy().tolist()

    @rule(person=people, id=ids)
    def open_a_page(self, person, id):
        view = self.sessions[person].view(id, None, may_review=True)
        self.pages[person] = id, view.sight, view.state.dispute

    @precondition(lambda self: self.pages)
    @rule(who=choices, choice=choices, skips=st.booleans())
    def answer_on_a_page(self, who, choice, skips):
        person = sorted(self.pages)[who % len(self.pages)]
        (id, sight, _), session = self.pages.pop(person), self.sessions[person]
        name, note = None if skips and not choice else self.a_class(choice), f"{next(self.counter)}"
        before, now = copy.deepcopy(self.rows()[id]), session.view(id, None, may_review=True)
        step = session.last_answer()
        if not name and sight.shows_label and before.label():  # The note would be lost.
            with pytest.raises(ValueError, match="A note is saved with an answer"):
                session.skip(id, note, sight)
            note = None
        try:
            if name:
                session.answer(id, self.names[name], note, sight)
            else:
                session.skip(id, note, sight)
        except OutOfDateError:
            assert now.sight.version != sight.version
            return
        if session.last_answer() == step:  # A repeat, or moving on from a label.
            assert now.sight.version != sight.version or (not name and before.counts()[1])
            return
        counts = before.counts()
        if sight.shows_label:
            assert now.sight.version == sight.version, "a label was overruled unseen"
        if not (sight.shows_label and counts and (counts[1] or before.ruling)):
            kind = "answer"
        elif now.state.dispute == "disputed":
            kind = "decide"
        else:
            kind = "keep" if counts[0] != person and counts[1] == self.names[name] else "change"
        self.undoable[person].append((len(self.events), self.n_entries + 1, self.was))
        self.happened(kind, id, person, name, note)

    @rule(person=people, id=ids, choice=choices, case=st.sampled_from([str.upper, str.lower]))
    def add_a_sheet(self, person, id, choice, case):
        self.sessions[person].take(0)  # So that the name is known as it is spelled here.
        name, row = self.a_class(choice), self.rows()[id]
        sheet = pd.DataFrame({"id": [id], "label": [self.names[name]]})
        report = self.campaign.add(sheet, name=case(person))
        if report.unchanged:
            assert (id, person) in self.ever_said
            return
        own, kind = row.standing().get(person), "answer"
        if own and own == row.counts() and (own[1] or row.ruling):
            kind = "decide" if self.was[1][IDS.index(id)][3] == "disputed" else "change"
        self.happened(kind, id, person, name, own and own[2])

    @rule(person=people)
    def add_an_untouched_export(self, person):
        report = self.campaign.add(self.campaign.export(), name=person)
        assert (report.labelled, report.skipped, report.changed) == (0, 0, [])

    @rule(person=people)
    def undo(self, person):
        step = self.sessions[person].undo()
        assert (step is not None) == bool(self.undoable[person])
        if step:
            at, n_entries, (names, exported) = self.undoable[person].pop()
            if n_entries == self.n_entries and names == self.was[0]:
                assert self.exported() == exported
            self.events[at] = None
            self.n_entries += 1

    @rule(id=ids)
    def clear(self, id):
        self.campaign.clear(id)
        if self.rows()[id].counts():
            self.happened("clear", id, None, None, None)

    @rule(choice=choices, into=choices, how=st.sampled_from(["rename", "merge", "remove"]))
    def change_a_class(self, choice, into, how):
        old = self.names[self.a_class(choice)]
        new = {"rename": f"n{next(self.counter)}", "merge": self.names[self.a_class(into)]}.get(how)
        if how != "rename" and len(self.campaign.classes) == 2:
            return
        self.campaign.update(**{"rename_classes": {old: new}} if new else {"remove_classes": [old]})
        if new:
            self.names = {first: new if name == old else name for first, name in self.names.items()}
        else:
            self.events += [("remove", id, None, self.a_class(choice), None) for id in IDS]
            self.removed.add(old)

    @invariant()
    def the_campaign_says_what_the_model_says(self):
        rows, exported = self.rows(), self.exported()
        self.was = (dict(self.names), len(self.removed)), exported
        counting = [row.counts() or (None, None, None) for row in rows.values()]
        assert [row[:3] for row in exported] == [
            [label, who, note] for who, label, note in counting
        ]

        expected, pairs = [], []
        for id, row in rows.items():
            expected += [(id, *each) for each in row.standing().values()]
            labels = [label for _, label, _ in row.answers.values() if label]
            pairs += [labels[0] == label for label in labels[1:]]
        answers = self.campaign.answers().drop(columns="time")
        assert list(answers.itertuples(index=False, name=None)) == expected
        assert len(self.campaign.answers(history=True)) == self.n_entries

        status = self.campaign.status()
        assert (status.agreement or (0, 0))[:2] == (len(pairs), sum(pairs))
        assert status.n_labelled == sum(label is not None for _, label, _ in counting)


TestTeam = pytest.mark.filterwarnings("error")(Team.TestCase)
TestTeam.settings = settings(
    max_examples=25, stateful_step_count=30, derandomize=True, deadline=None
)
