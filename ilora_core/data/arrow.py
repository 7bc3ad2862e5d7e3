"""Parquet and Arrow files to rows, with the class names that Hugging Face stores in them."""

import io
import itertools
import json
from pathlib import Path
from typing import Any

from ilora_core.cli import InputError
from ilora_core.data.spreadsheets import Cells, Unusable, require_cell_count
from ilora_core.data.text import read_bytes, require_unpacked_size


def arrow_cells(path: Path, is_parquet: bool, is_older: bool) -> Cells:
    try:
        import pyarrow.ipc
        import pyarrow.parquet
    except ImportError:
        raise InputError(f"{path} needs the parquet extra: pip install pyarrow") from None
    source = io.BytesIO(read_bytes(path)) if path.suffix.lower() == ".gz" else str(path)
    numbers, size = itertools.count(1), 0
    try:
        if is_parquet:
            file = pyarrow.parquet.ParquetFile(source)
            require_cell_count(path, file.metadata.num_rows * file.metadata.num_columns)
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            require_unpacked_size(path, sum(group.total_byte_size for group in groups))
            schema, batches = file.schema_arrow, file.iter_batches(256)
        else:
            batches = pyarrow.ipc.open_stream(source)
            schema = batches.schema
        features = {} if is_older else _features(schema.metadata or {})
        for batch in batches:
            size += batch.nbytes  # repeated values unpack to more than the metadata says
            require_unpacked_size(path, size)
            columns = [
                _with_class_names(column.to_pylist(), features.get(name))
                for name, column in zip(schema.names, batch.columns, strict=True)
            ]
            for row in zip(*columns, strict=True):
                yield f"{path}, row {next(numbers)}", zip(schema.names, row, strict=True)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        kind, cause = "Parquet" if is_parquet else "Arrow stream", " ".join(str(error).split())
        raise InputError(f"{path} is no readable {kind} ({cause[:100]}); save it again") from None


def _features(metadata: dict[bytes, bytes]) -> dict[str, Any]:
    try:
        return dict(json.loads(metadata[b"huggingface"])["info"]["features"])
    except (LookupError, TypeError):
        return {}


def _with_class_names(values: list[Any], feature: Any) -> list[Any]:
    """A column with names for its class numbers. Any other column stays as it is."""
    inner = feature.get("feature") if isinstance(feature, dict) else None
    if isinstance(feature, list) and feature:  # how older versions describe a list
        inner = feature[0]
    if names := _class_names(feature):
        return [_class_name(value, names) for value in values]
    if names := _class_names(inner):
        # All of a row's tags make one answer, where a bare list would be a choice of answers.
        return [_tag_list(value, names) for value in values]
    return values


def _class_names(feature: Any) -> list[str]:
    is_class = isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    return [str(name) for name in feature.get("names") or []] if is_class else []


def _class_name(value: object, names: list[str]) -> object:
    if not isinstance(value, int):
        return value
    if value == -1:  # Hugging Face's mark of a row with no label
        return None
    if value not in range(len(names)):
        return Unusable(f"is {value}, and the file names {len(names)} classes; correct it")
    return names[value]


def _tag_list(value: object, names: list[str]) -> object:
    if not isinstance(value, list):
        return value
    tags = [_class_name(number, names) for number in value]
    faults = [tag for tag in tags if isinstance(tag, Unusable)]
    return faults[0] if faults else json.dumps(tags, ensure_ascii=False)
