"""What a campaign was told, and what it found in its file."""

import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from modal_bemps.labels.base import LabelKind
from modal_bemps.labels.kinds import (
    KINDS,
)
from modal_bemps.rows.pixels import is_readable
from modal_bemps.runtime.arguments import check_choice, check_count, check_fraction
from modal_bemps.strategies.table import STRATEGIES


@dataclass(frozen=True)
class Settings:
    """The fields' names are stored, and a default stands for a field that an older file lacks."""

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
    check_share: float = 0.2
    double_share: float = 0.0
    find: str | None = None

    @property
    def label_kind(self) -> LabelKind:
        """The kind of label."""
        return KINDS[self.kind]

    @property
    def other_columns(self) -> list[str]:
        """The columns that are neither the id nor the text."""
        return [name for name in self.columns if name not in (self.id_column, self.text_column)]

    @property
    def predicted_columns(self) -> list[str]:
        """The columns that an export with predictions adds."""
        return ["prediction", self.label_kind.certainty_column]

    @property
    def model_name(self) -> str:
        """What two rounds share if they have the same kind of model."""
        return f"{'fine-tuned' if self.fine_tune else 'few-shot'} {self.model or ''}"

    def model_input(self, text: str) -> str:
        """Return the text, or the image's whole path."""
        return text if self.image_folder is None else str(Path(self.image_folder, text))

    def can_read(self, text: str) -> bool:
        """Tell whether a model can take a row. An image may have been deleted or damaged."""
        if self.image_folder is None:
            return True
        return is_readable(Path(self.model_input(text)), self.images_checked_at)

    def with_images_in(self, images: str | None, campaign: Path) -> "Settings":
        """Return these settings with that folder of images."""
        relative = None
        with suppress(ValueError):  # On Windows they may be on two drives.
            relative = images and os.path.relpath(images, campaign.resolve())
        return replace(self, image_folder=images, images_from_campaign=relative)

    def changed(self, **given: Any) -> "Settings":
        """Return these settings with the user's values, checked. None leaves a value as it is."""
        values = {name: value for name, value in given.items() if value is not None}
        if (fine_tune := bool(values.pop("fine_tune", self.fine_tune))) != self.fine_tune:
            values["fine_tune"] = fine_tune
            if self.strategy == _best_strategy(self.fine_tune):
                values.setdefault("strategy", _best_strategy(fine_tune))
        if "model" in values:
            is_default = values["model"] == "default"
            values["model"] = (
                None
                if is_default
                else _checked_model(values["model"], is_text=self.image_folder is None)
            )
        new = replace(self, **values)
        check_choice("strategy", new.strategy, list(STRATEGIES))
        if new.label_kind.is_numeric and (
            new.fine_tune or new.strategy not in ("coremse", "random")
        ):
            raise ValueError("Numbers take the strategy coremse or random, and no fine-tuning.")
        if new.strategy == "alps" and new.image_folder is not None:
            raise ValueError("The strategy alps is for texts only.")
        return replace(
            new,
            batch_size=check_count("batch_size", new.batch_size),
            random_state=check_count("random_state", new.random_state, minimum=0),
            check_share=check_fraction("check_share", new.check_share),
            double_share=check_fraction("double_share", new.double_share),
        )


def _best_strategy(fine_tune: bool) -> str:
    return "cover" if fine_tune else "coremse"


def _checked_model(model: str | os.PathLike[str], *, is_text: bool) -> str:
    """Return the name to store. A folder's is absolute, since later commands run from anywhere."""
    if not os.fspath(model).strip():
        raise ValueError("model must be a Hugging Face name or a folder, and it is empty.")
    from modal_bemps.networks.model_files import IMAGES, TEXT, check_model

    folder = Path(model).expanduser()
    name = str(folder.resolve()) if folder.is_dir() else os.fspath(model)
    check_model(name, TEXT if is_text else IMAGES)
    return name
