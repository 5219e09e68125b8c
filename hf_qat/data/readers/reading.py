"""The flags that settle how data is read."""

from dataclasses import dataclass, fields
from typing import Any

from hf_qat.data.readers.cells import plain_name
from hf_qat.errors import QATError
from hf_qat.flags import flag, list_flag

_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";"}


@dataclass
class Reading:
    """How to read data. Each setting is inferred, and needs its flag only where the data is ambiguous."""

    text_column: str | None = flag("The column that holds the text, chat or token ids, if it is not clear.")
    prompt_column: list[str] | None = list_flag(  # noqa: RUF009
        "The column, or columns, that --completion_column replies to."
    )
    completion_column: str | None = flag("The column that holds the reply to --prompt_column.")
    ignore_columns: list[str] | None = list_flag(  # noqa: RUF009
        "Columns, and fields or roles of messages, to leave out on purpose."
    )
    encoding: str | None = flag("The encoding of files that are not Unicode, such as cp1252 or cp949.")
    delimiter: str | None = flag("The character between a table's cells, or tab.")
    literal_quotes: bool = flag("A table's cells are never quoted, so its quotation marks are text.", False)

    def __post_init__(self) -> None:
        if bool(self.prompt_column) != bool(self.completion_column):
            raise QATError("--prompt_column and --completion_column go together: give both or neither.")
        if self.text_column and self.prompt_column:
            raise QATError("--text_column and --prompt_column are both given: keep one.")
        named = [self.text_column, self.completion_column, *(self.prompt_column or ())]
        for name in self.ignore_columns or ():
            if plain_name(name) in map(plain_name, filter(None, named)):
                raise QATError(f"--ignore_columns {name} is also named as a column to use: keep one.")
        if self.delimiter is not None:
            self.delimiter = _DELIMITER_NAMES.get(self.delimiter.lower(), self.delimiter)
            if len(self.delimiter) != 1 or self.delimiter in '"\r\n':
                raise QATError(f"--delimiter {self.delimiter!r} cannot work: use one character, or tab.")
        if self.encoding is not None:
            try:
                "a".encode(self.encoding)
            except (LookupError, ValueError) as error:
                raise QATError(
                    f"--encoding {self.encoding} is unknown: use a name such as cp1252, cp949 or utf-16."
                ) from error

    def main_names(self) -> set[str]:
        """The name of the column to train on, if a flag gives it."""
        return {plain_name(name) for name in (self.text_column, self.completion_column) if name}

    def reading_flags(self) -> dict[str, Any]:
        """The flags of this class that are set, by name."""
        return {each.name: value for each in fields(Reading) if (value := getattr(self, each.name))}
