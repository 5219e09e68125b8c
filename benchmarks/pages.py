"""Puts measured tables into the docs."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
_TABLES = re.compile(r"(?<=<!-- tables -->\n).*(?=<!-- end of tables -->)", re.DOTALL)


def write_tables(page: Path, tables: str) -> None:
    page.write_text(_TABLES.sub(lambda _: tables, page.read_text(encoding="utf-8")), encoding="utf-8")
