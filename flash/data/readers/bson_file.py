"""Reads BSON, as mongodump writes it."""

from collections.abc import Iterator
from typing import Any

from flash.data.location import LocatedError, Record, SourceLocation
from flash.data.readers.data_file import DataFile
from flash.data.readers.values import BadValueError, as_record, json_scalar


def read_bson(file: DataFile) -> Iterator[Record]:
    try:
        from bson import Code, Decimal128, Int64, InvalidBSON, ObjectId, decode_file_iter
    except ImportError:
        raise file.error("reading .bson needs pymongo: run `pip install pymongo`, or export the data as JSON") from None
    own_types = {ObjectId: str, Code: str, Int64: int, Decimal128: Decimal128.to_decimal}

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list):
            return [plain(item) for item in value]
        return json_scalar(own_types[type(value)](value) if type(value) in own_types else value)

    number = 0
    with file.open_bytes() as stream:
        try:
            for number, document in enumerate(decode_file_iter(stream), 1):
                where = SourceLocation(file.name, number, "row")
                try:
                    yield as_record(where, plain(document))
                except BadValueError as error:
                    yield Record(where, {}, f"a field {error}")
        except (InvalidBSON, ValueError) as error:
            raise LocatedError(SourceLocation(file.name, number + 1, "row"), f"not valid BSON ({error})") from None
