"""Writes the section `dataset`, so that the same rows and columns are trained as in the peer."""

from collections.abc import Sequence

from framework.convert.images import image_folders
from framework.convert.job import ONLINE_KINDS, SWIFT, Job
from framework.convert.sources import DataSet, Entry, data_sets
from framework.convert.survey import Survey, survey
from framework.core import UserError

# Beside `messages`, ms-swift reads only these columns, and those whose names begin so.
_SWIFT_COLUMNS = (
    *("messages", "system", "tools", "label", "margin", "chat_template_kwargs"),
    *("rejected_", "positive_", "negative_", "image", "video", "audio"),
)
_WEIGHT_KEYS = {"weight", "loss_weight", "loss_scale", "loss_mask", "loss", "train", "training", "train_detail"}
_OTHER_SPELLINGS = ("messages", "conversations"), ("messages", "conversation"), ("label", "kto_tag")


def convert_data(job: Job) -> None:
    """Set the section `dataset`, `job.rows` and `job.images`."""
    train, val = data_sets(job)
    if not train:
        job.notes.append("It names no training data that can be carried over. Set dataset.train.")
    read = [(one, _surveyed(job, one)) for one in (*train, *val)]
    for _, rows in read[: len(train)]:
        job.rows.include(rows)
    for _, rows in read:
        job.images.include(rows.images)
    entries = _limited_entries(job, read)
    for key, of_key in (("dataset.train", entries[: len(train)]), ("dataset.val", entries[len(train) :])):
        short = [entry["name_or_path"] if len(entry) == 1 else entry for entry in of_key]
        job.put(key, short[0] if len(short) == 1 else short or None)
    _convert_columns(job, read)
    _check_messages(job)
    share = job.number("val_size", "split_dataset_ratio", "test_split_size")
    if share and share >= 1:
        job.leave("val_size", "set dataset.val_ratio to a share of the rows")
    elif share and not val:
        job.put("dataset.val_ratio", share)
    taken = sum(_rows_taken(*one) * one[0].entry.get("weight", 1) for one in read[: len(train)])
    job.epoch_rows = int(taken * (1 - (job.config.safe_get("dataset.val_ratio") or 0)))


def _check_messages(job: Job) -> None:
    """Only ms-swift reads a message's mask, and it fills in the names in its own rows about the model."""
    if keys := sorted(job.rows.message_keys & _WEIGHT_KEYS - ({"loss"} if job.peer == SWIFT else set())):
        job.leave(job.data_setting, f"a message's '{keys[0]}' weights it here, and not in the same way in {job.peer}")
    for name in ("model_name", "model_author"):
        if job.take(name) and "self-cognition" in str(job.take("dataset")):
            job.leave(name, "write it into the rows of self-cognition, in place of their placeholder")


def _rows_taken(data: DataSet, rows: Survey) -> int:
    return min(filter(None, [data.drawn or rows.count, data.first]), default=0)


def _surveyed(job: Job, data: DataSet) -> Survey:
    try:
        return survey(data.entry, data.columns, data.used, image_folders(job))
    except UserError as error:
        job.leave_unread(job.data_setting, error)
        return Survey()


def _limited_entries(job: Job, read: Sequence[tuple[DataSet, Survey]]) -> list[Entry]:
    """Return the entries, each with the number of rows that the peer takes from it."""
    entries = []
    ways = set()
    for data, rows in read:
        wanted = _rows_taken(data, rows)
        entry = dict(data.entry)
        if rows.count and wanted > rows.count:
            entry["weight"] = entry.get("weight", 1) * wanted / rows.count
        elif wanted != rows.count:
            entry["max_rows"] = wanted
            ways.add("random" if data.drawn else "first")
            if entry["name_or_path"].endswith("*"):
                job.leave(job.data_setting, f"each file of {entry['name_or_path']} gives {wanted} rows here, not all")
        entries.append(entry)
    if ways == {"first"}:
        job.put("dataset.sample", "first")
    elif len(ways) > 1:
        job.leave("max_samples", "it takes the first rows, and here they are drawn at random as for num_samples")
    return entries


def _convert_columns(job: Job, read: Sequence[tuple[DataSet, Survey]]) -> None:
    """One mapping and one list of ignored columns serve all files here."""
    mapping: dict[str, str] = {}
    ignored = set(job.config.safe_get("dataset.ignore_fields") or ())
    used = set()
    for data, rows in read:
        for name, column in data.columns.items():
            is_read_anyway = column == name or (name, column) in _OTHER_SPELLINGS
            if not is_read_anyway and mapping.setdefault(name, column) != column:
                job.leave(
                    job.data_setting, f"dataset.columns serves all files. Rename the column '{column}' to '{name}'"
                )
        of_set = _used_columns(job, data, rows)
        used |= of_set
        ignored |= rows.columns - of_set
    if both := sorted(ignored & used):
        job.leave(job.data_setting, f"only some of the files' '{both[0]}' is read. Remove that column from the others")
    for name, column in mapping.items():
        job.put(f"dataset.columns.{name}", column)
    # A mapped column takes the place of the one that has the field's own name.
    job.put("dataset.ignore_fields", sorted(ignored - used - mapping.keys()) or None)


def _used_columns(job: Job, data: DataSet, rows: Survey) -> set[str]:
    if data.used is not None:
        return rows.columns & set(data.used)
    hidden = set(job.config.safe_get("dataset.ignore_fields") or ())
    if job.peer == SWIFT and job.kind in ("sft", "gkd"):  # We would read these, and it does not.
        hidden |= {"context", "label"} - set(data.columns.values())
    if job.peer != SWIFT or job.kind in ONLINE_KINDS or "messages" not in rows.columns:
        return rows.columns - hidden
    return {name for name in rows.columns - hidden if name.startswith(_SWIFT_COLUMNS) or name in data.columns.values()}
