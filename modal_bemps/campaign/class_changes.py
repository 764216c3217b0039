"""Adding, describing, renaming, merging and removing classes, and finding one for skipped rows."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache

from modal_bemps.campaign.log import Entry
from modal_bemps.campaign.store import Store
from modal_bemps.labels.names import (
    ClassNames,
    check_class_names,
    check_descriptions,
)
from modal_bemps.tables.cells import as_text, folded


def change_classes(
    store: Store, add: Iterable[str], rename: Mapping[str, str], remove: Iterable[str]
) -> None:
    """Add, then rename, then remove. A new name that is another class's merges the two."""
    settings, classes = store.settings(), store.descriptions()
    added = check_descriptions(add, "The list of classes to add")
    removed = check_class_names(remove, "The list of classes to remove")
    if not isinstance(rename, Mapping):
        raise TypeError(f"rename_classes must be a dict of old to new name, got {rename!r:.60}.")
    if not (added or rename or removed):
        return
    if settings.label_kind.is_numeric:
        raise ValueError("This campaign's labels are numbers, so it has no classes.")
    known = {folded(name): name for name in classes}
    for name, description in added.items():
        name = known.get(folded(name), name)
        classes[name] = description or classes.get(name)
    if isinstance(add, Mapping):  # There, an empty description takes the old one away.
        classes |= {class_named(classes, name): None for name, text in add.items() if text == ""}

    new_names = _new_names(list(classes), rename, removed)
    kept = {new: _description(new, classes, new_names) for new in new_names.values() if new}
    least = settings.label_kind.min_classes
    if len(kept) < least:
        raise ValueError(
            f"A campaign needs at least {least} class{'es' * (least > 1)}, "
            f"and would have {list(kept)}."
        )
    settings.label_kind.check_class_names(list(kept))
    store.add_classes({name: None for name in classes if name not in known.values()})
    is_renamed = any(old != new for old, new in new_names.items())
    if is_renamed:
        _rename_predictions(store, new_names)
    _store_changes(store, new_names, kept)
    if is_renamed:
        store.derive()
    store.set_settings(replace(settings, find=settings.find and new_names[settings.find]))


def label_skipped(store: Store, name: str) -> None:
    """Give every skipped row a class, which is added if it is new."""
    change_classes(store, [name], {}, [])
    label = class_named(store.classes(), name)
    store.append([Entry(at, "", "correction", label) for at in _skipped(store)])


def reopen_skipped(store: Store) -> None:
    """Leave every skipped row open again."""
    store.append([Entry(at, "", "clear") for at in _skipped(store)])


def _skipped(store: Store) -> list[int]:
    return [at for at, label in store.answers().items() if label is None]


def class_named(classes: Iterable[str], name: str) -> str:
    """Return the class that a person means by this name."""
    finder = ClassNames(list(classes))
    if (found := finder.find(as_text(name))) is None:
        raise ValueError(finder.why_not(as_text(name)).replace("the label", "The name", 1))
    return found


def _new_names(
    classes: list[str], rename: Mapping[str, str], removed: list[str]
) -> dict[str, str | None]:
    """Return each class's name afterwards, or None. All renames happen at once."""
    renamed = {
        class_named(classes, old): check_class_names([new], "The class")[0]
        for old, new in rename.items()
    }
    gone = [class_named(classes, name) for name in removed]
    spellings = {folded(name): name for name in classes if name not in renamed}
    if both := [
        name for name in gone if name in renamed or folded(name) in map(folded, renamed.values())
    ]:
        raise ValueError(f"The class {both[0]!r} can't be removed and be part of a renaming.")
    names = {old: renamed.get(old, old) for old in classes}
    return {o: None if o in gone else spellings.setdefault(folded(n), n) for o, n in names.items()}


def _description(
    name: str, descriptions: dict[str, str | None], new_names: dict[str, str | None]
) -> str | None:
    """The model reads a description in place of the name, so a part's can't stand for a merger."""
    merged = [old for old, new in new_names.items() if new == name]
    if name in merged:
        return descriptions[name]
    return descriptions[merged[0]] if len(merged) == 1 else None


def _store_changes(
    store: Store, new_names: dict[str, str | None], descriptions: dict[str, str | None]
) -> None:
    """Of merged classes, the one that keeps its name lives on, or else the first."""
    survivors: dict[str, int] = {}
    now = store.log_version()
    for each in sorted(store.stored_classes(), key=lambda each: new_names[each.name] != each.name):
        name = new_names[each.name]
        if name is None or name in survivors:
            store.update_class(
                each._replace(removed_after=now, merged_into=survivors.get(name or ""))
            )
        else:
            survivors[name] = each.number
            store.update_class(each._replace(name=name, description=descriptions[name]))


def _rename_predictions(store: Store, new_names: dict[str, str | None]) -> None:
    kind = store.settings().label_kind

    def renamed(label: str) -> str | None:
        return kind.renamed(label, lambda name: new_names.get(name, name))

    store.rename_predictions(cache(renamed))
