"""Adding, describing, renaming, merging and removing classes, and finding one for skipped rows."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cache

from modal_bemps.campaign.log import Entry
from modal_bemps.campaign.new_classes import note_new_classes
from modal_bemps.campaign.settings import Settings
from modal_bemps.campaign.store import Store
from modal_bemps.labels.base import LabelKind
from modal_bemps.labels.names import ClassNames, check_class_names, check_descriptions
from modal_bemps.tables.cells import as_text, folded


def change_classes(
    store: Store, add: Iterable[str], rename: Mapping[str, str], remove: Iterable[str]
) -> None:
    """Add, then rename, then remove. A new name that is another class's merges the two."""
    added = check_descriptions(add, "The list of classes to add")
    removed = check_class_names(remove, "The list of classes to remove")
    if not isinstance(rename, Mapping):
        raise TypeError(f"rename_classes must be a dict of old to new name, got {rename!r:.60}.")
    if not (added or rename or removed):
        return
    settings = store.settings()
    kind = settings.label_kind
    if kind.is_numeric:
        raise ValueError("This campaign's labels are numbers, so it has no classes.")

    stored = store.descriptions()
    descriptions = _with_added(stored, added)
    if isinstance(add, Mapping):  # There, an empty description takes the old one away.
        for name, description in add.items():
            if description == "":
                descriptions[class_named(descriptions, name)] = None
    new_names = _new_names(list(descriptions), rename, removed)
    kept = {
        name: _description(name, descriptions, new_names) for name in new_names.values() if name
    }
    _check_classes(kind, list(kept))

    store.add_classes({name: None for name in descriptions if name not in stored})
    _store_changes(store, new_names, kept)
    if any(old != new for old, new in new_names.items()):
        _rename_predictions(store, kind, new_names)
        store.derive()
    find = settings.find and new_names[settings.find]
    former = _former_names(settings, new_names, added=descriptions.keys() - stored.keys())
    store.set_settings(replace(settings, find=find, former_class_names=former))
    note_new_classes(store, kept.keys() - {new_names[name] for name in stored})


def label_skipped(store: Store, name: str) -> None:
    """Give every skipped row a class, which is added if it is new."""
    if store.settings().label_kind.has_offsets:
        raise ValueError("A whole row takes no class where spans are marked. Use --reopen-skipped.")
    added_after = store.settings().classes_added_after
    change_classes(store, [name], {}, [])
    # The class is for the rows that fit no other, so no labelled row lacks it.
    store.set_settings(replace(store.settings(), classes_added_after=added_after))
    label = class_named(store.classes(), name)
    store.append([Entry(position, "", "correction", label) for position in _skipped(store)])


def reopen_skipped(store: Store) -> None:
    """Leave every skipped row open again."""
    store.append([Entry(position, "", "clear") for position in _skipped(store)])


def class_named(classes: Iterable[str], name: str) -> str:
    """Return the class that a person means by this name."""
    names = ClassNames(list(classes))
    found = names.find(as_text(name))
    if found is None:
        raise ValueError(names.why_not(as_text(name)).replace("the label", "The name", 1))
    return found


def _former_names(
    settings: Settings, new_names: dict[str, str | None], added: Collection[str]
) -> dict[str, str]:
    """Return today's name for each name that stored weak labels may have for a class."""
    if not settings.guess_columns:
        return {}
    earlier = {old: now for old, now in settings.former_class_names.items() if old not in added}
    before = {name: name for name in new_names} | earlier
    after = {old: new_names.get(name) for old, name in before.items()}
    return {old: name for old, name in after.items() if name and name != old}


def _skipped(store: Store) -> list[int]:
    return [position for position, label in store.answers().items() if label is None]


def _with_added(
    stored: Mapping[str, str | None], added: Mapping[str, str | None]
) -> dict[str, str | None]:
    """Return all classes' descriptions. A known class keeps its spelling."""
    descriptions = dict(stored)
    spellings = {folded(name): name for name in stored}
    for given, description in added.items():
        name = spellings.get(folded(given), given)
        descriptions[name] = description or descriptions.get(name)
    return descriptions


def _new_names(
    classes: list[str], rename: Mapping[str, str], remove: list[str]
) -> dict[str, str | None]:
    """Return each class's name afterwards, or None. All renames happen at once."""
    renamed = {
        class_named(classes, old): check_class_names([new], "The class")[0]
        for old, new in rename.items()
    }
    removed = [class_named(classes, name) for name in remove]
    targets = {folded(name) for name in renamed.values()}
    for name in removed:
        if name in renamed or folded(name) in targets:
            raise ValueError(f"The class {name!r} can't be removed and be part of a renaming.")

    spellings = {folded(name): name for name in classes if name not in renamed}
    new_names: dict[str, str | None] = {}
    for old in classes:
        if old in removed:
            new_names[old] = None
        else:
            new = renamed.get(old, old)
            new_names[old] = spellings.setdefault(folded(new), new)
    return new_names


def _description(
    name: str, descriptions: dict[str, str | None], new_names: dict[str, str | None]
) -> str | None:
    """Return the description of the class that will have this name.

    The model reads a description in place of the name, so a part's can't stand for a merger.
    """
    parts = [old for old, new in new_names.items() if new == name]
    if name in parts:
        return descriptions[name]
    return descriptions[parts[0]] if len(parts) == 1 else None


def _check_classes(kind: LabelKind, classes: list[str]) -> None:
    if len(classes) < kind.min_classes:
        needed = "1 class" if kind.min_classes == 1 else f"{kind.min_classes} classes"
        raise ValueError(f"A campaign needs at least {needed}, and would have {classes}.")
    kind.check_class_names(classes)


def _store_changes(
    store: Store, new_names: dict[str, str | None], descriptions: dict[str, str | None]
) -> None:
    """Update the classes. Of merged ones, the one that keeps its name lives on, or the first."""
    classes = store.stored_classes()
    classes.sort(key=lambda stored: new_names[stored.name] != stored.name)
    now = store.log_version()
    survivors: dict[str, int] = {}
    for stored in classes:
        name = new_names[stored.name]
        if name is None:
            changed = stored._replace(removed_after=now)
        elif name in survivors:
            changed = stored._replace(removed_after=now, merged_into=survivors[name])
        else:
            changed = stored._replace(name=name, description=descriptions[name])
            survivors[name] = stored.number
        store.update_class(changed)


def _rename_predictions(store: Store, kind: LabelKind, new_names: dict[str, str | None]) -> None:
    @cache
    def renamed(label: str) -> str | None:
        return kind.renamed(label, lambda name: new_names.get(name, name))

    store.rename_predictions(renamed)
