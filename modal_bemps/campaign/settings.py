"""What a campaign was told, and what it found in its file."""

import os
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from modal_bemps.campaign.engines import Engine, ModelColumns, engine_for
from modal_bemps.labels.base import LabelKind
from modal_bemps.labels.classes import ClassLabel
from modal_bemps.labels.kinds import KINDS
from modal_bemps.networks.model_files import IMAGES, TEXT, check_model
from modal_bemps.rows.images import is_readable
from modal_bemps.runtime.arguments import check_accuracy, check_choice, check_count, check_fraction
from modal_bemps.strategies.table import STRATEGIES
from modal_bemps.tables.cells import folded

_SPAN_STRATEGIES = ("coremse", "corelog", "cover", "margin", "entropy", "bald", "random")


@dataclass(frozen=True)
class Settings:
    """A campaign's settings. The fields' names are stored: renaming one takes a migration."""

    source: str | None
    n_rows: int
    n_first_rows: int
    """Those that were not appended."""
    columns: list[str]
    id_column: str | None
    text_column: str
    """Empty where a row's text is ``joined_columns`` put together."""
    label_column: str | None
    model: str | None = None
    strategy: str = "coremse"
    batch_size: int = 20
    random_state: int = 0
    fine_tune: bool = False
    kind: str = "class"
    """The name of the kind of label."""
    joined_columns: list[str] = field(default_factory=list)
    image_folder: str | None = None
    """Where it is set, a row's text is an image's path from there."""
    images_from_campaign: str | None = None
    """The same folder from the campaign's own, in case both are moved."""
    images_checked_at: float = 0.0
    """An image that is older than this could be read then."""
    appended: list[str] = field(default_factory=list)
    """The files that rows or columns came from later."""
    check_share: float = 0.2
    double_share: float = 0.0
    find: str | None = None
    file_column: str | None = None
    """The column that names each row's file, in a campaign that started from several."""
    target_accuracy: float = 0.0
    """0 is none."""
    weak_label_columns: list[str] = field(default_factory=list)
    feature_columns: list[str] = field(default_factory=list)
    guess_columns: list[str] = field(default_factory=list)
    """Every column that has held weak labels. Those would sway the people who label."""
    former_class_names: dict[str, str] = field(default_factory=dict)
    """Today's name for each name that the weak labels may still have for a class."""
    joined_from: dict[str, str] = field(default_factory=dict)
    """The name that each joined column had in its own file."""
    n_joins: int = 0
    """How many files of weak labels were joined. Each may have changed the stored cells."""
    classes_added_after: dict[str, int] = field(default_factory=dict)
    """By its number, the log's last entry before each class that earlier labels may lack."""

    @property
    def label_kind(self) -> LabelKind:
        """The kind of label."""
        return KINDS[self.kind]

    @property
    def engine(self) -> Engine:
        """What builds the model."""
        columns = ModelColumns(
            self.text_column or "text", tuple(self.weak_label_columns), tuple(self.feature_columns)
        )
        return engine_for(
            self.label_kind, self.fine_tune, self.model, self.has_images, self.random_state, columns
        )

    @property
    def has_images(self) -> bool:
        """Whether the rows are images, and not texts."""
        return self.image_folder is not None

    @property
    def other_columns(self) -> list[str]:
        """The columns that are neither the id nor the text."""
        return [name for name in self.columns if name not in (self.id_column, self.text_column)]

    @property
    def predicted_columns(self) -> list[str]:
        """The columns that an export with predictions adds."""
        return ["prediction", self.label_kind.certainty_column]

    @property
    def guesses_named_label(self) -> list[str]:
        """The columns of guesses that their files call label, as people's labels are called."""
        columns = self.guess_columns
        return [name for name in columns if folded(self.joined_from.get(name, name)) == "label"]

    def gives_a_guess_away(self, column: str) -> bool:
        """Tell whether a column has held guesses, or goes with one, as llm_reason does with llm."""
        if column in self.feature_columns:
            return False
        return _first_word(column) in map(_first_word, self.guess_columns)

    @property
    def mixes_in_checks(self) -> bool:
        """Whether batches have check rows. A search or an audit has its own way to end."""
        return bool(self.check_share) and not (self.find or self.target_accuracy)

    @property
    def has_one_class(self) -> bool:
        """Whether each row gets exactly one class."""
        return self.kind == ClassLabel.name

    def check_has_one_class(self, purpose: str) -> None:
        """Refuse another kind of label than one class per row."""
        if not self.has_one_class:
            kind = {"number": "a number", "spans": "spans"}.get(self.kind, "several labels")
            raise ValueError(f"{purpose} needs one class per row, and these rows have {kind}.")

    def check_is_typed(self, folder: str | os.PathLike[str]) -> None:
        """Refuse labels that nobody could type, in a terminal or a sheet."""
        if self.label_kind.has_offsets:
            raise ValueError(
                "Spans are labelled in the browser, and not in the terminal or in sheets. Run: "
                f"modal-bemps serve {shlex.quote(os.fspath(folder))}"
            )

    def model_input(self, text: str) -> str:
        """Return the text, or the image's whole path."""
        return text if self.image_folder is None else str(Path(self.image_folder, text))

    def can_read(self, text: str) -> bool:
        """Tell whether a model can take a row. An image may have been deleted or damaged."""
        if not self.has_images:
            return True
        return is_readable(Path(self.model_input(text)), self.images_checked_at)

    def with_images_in(self, images: str | None, campaign: Path) -> Self:
        """Return these settings with that folder of images."""
        relative = None
        with suppress(ValueError):  # On Windows they may be on two drives.
            relative = images and os.path.relpath(images, campaign.resolve())
        return replace(self, image_folder=images, images_from_campaign=relative)

    def changed(self, **options: Any) -> Self:
        """Return these settings with the user's options, checked. None leaves a value as it is."""
        given = {name: value for name, value in options.items() if value is not None}
        if "model" in given:
            given["model"] = self._stored_model_name(given["model"])
        new = replace(self, **given)
        if "strategy" not in given and self.strategy == self.engine.default_strategy:
            new = replace(new, strategy=new.engine.default_strategy)
        new.engine.check(new.label_kind)
        self._check_strategy(new.strategy)
        if new.find and new.label_kind.has_offsets:
            raise ValueError(
                "--find is for whole rows' classes. For spans, use search --for-class."
            )
        if new.target_accuracy != 0:
            new = replace(
                new, target_accuracy=check_accuracy("target_accuracy", new.target_accuracy)
            )
            new.check_has_one_class("A target accuracy")
            if new.find:
                raise ValueError(
                    "A campaign can find a class or have a target accuracy, but not both. "
                    'Pass --find "" or --target-accuracy 0.'
                )
        return replace(
            new,
            fine_tune=bool(new.fine_tune),
            batch_size=check_count("batch_size", new.batch_size),
            random_state=check_count("random_state", new.random_state, minimum=0),
            check_share=check_fraction("check_share", new.check_share),
            double_share=check_fraction("double_share", new.double_share),
        )

    def _check_strategy(self, name: str) -> None:
        check_choice("strategy", name, list(STRATEGIES))
        if self.label_kind.is_numeric and not STRATEGIES[name].takes_numbers:
            usable = [other for other, each in STRATEGIES.items() if each.takes_numbers]
            raise ValueError(f"Numbers take the strategy {' or '.join(usable)}, got {name!r}.")
        if self.label_kind.has_offsets and name not in _SPAN_STRATEGIES:
            raise ValueError(
                f"Spans take the strategies {', '.join(_SPAN_STRATEGIES)}, got {name!r}."
            )
        if self.has_images and STRATEGIES[name].needs_text:
            raise ValueError(f"The strategy {name} is for texts only.")

    def _stored_model_name(self, model: str | os.PathLike[str]) -> str | None:
        """Check a model and return its name. A folder's is absolute, as commands run anywhere."""
        if model == "default":
            return None
        if not os.fspath(model).strip():
            raise ValueError("model must be a Hugging Face name or a folder, and it is empty.")
        folder = Path(model).expanduser()
        name = str(folder.resolve()) if folder.is_dir() else os.fspath(model)
        check_model(name, IMAGES if self.has_images else TEXT)
        return name


def _first_word(name: str) -> str:
    return re.split(r"[\W_]", folded(name))[0] or name
