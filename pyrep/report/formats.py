"""Sections as HTML and Markdown, and scores as CSV. In each, what users wrote stays text."""

import base64
import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jinja2
from tabulate import tabulate

from pyrep.report.content import Section, Table, shown, text_columns

MARK = '<meta name="generator" content="pyrep report">'


def html(sections: Sequence[Section], left_out: Mapping[str, str]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters["base64"] = lambda data: base64.b64encode(data).decode()
    page = templates.get_template("page.html")
    return page.render(sections=sections, left_out=left_out, shown=shown, text_columns=text_columns, mark=MARK)


def _plain(text: str) -> str:
    """An underscore inside a word has no meaning in Markdown."""
    return re.sub(r"[\\`*\[\]<>|&#$~]|(?<!\w)_|_(?!\w)|:(?=//)|(?<=www)\.", r"\\\g<0>", " ".join(text.split()))


def markdown_table(table: Table) -> str:
    rows = [[_plain(c) if isinstance(c, str) else shown(c, table.digits) for c in row] for row in table.rows]
    sides = ["left" if is_text else "right" for is_text in text_columns(table)]
    return tabulate(rows, [*map(_plain, table.columns)], "pipe", disable_numparse=True, colalign=sides)


def markdown(sections: Sequence[Section], left_out: Mapping[str, str]) -> str:
    parts = []
    for section in sections:
        parts += [f"## {_plain(section.title)}", f"Protocol: {_plain(section.protocol)}"]
        for table in section.tables:
            parts += [f"### {_plain(table.title)}", markdown_table(table), _plain(table.note)]
    if left_out:
        parts += ["## Left out", markdown_table(Table("", ["Run", "Why"], [[*item] for item in left_out.items()]))]
    return "\n\n".join(filter(None, parts)) + "\n"


def spreadsheet(rows: Iterable[Sequence[Any]]) -> str:
    """With a byte order mark, without which Excel misreads UTF-8. An apostrophe keeps text from being a formula."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(
        [f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell) else cell for cell in row]
        for row in rows
    )
    return "\ufeff" + buffer.getvalue()
