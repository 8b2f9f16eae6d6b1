"""Small tables that read well in a terminal and in a notebook."""

from __future__ import annotations

import abc
import html
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from replaysvc_core.checks import printable
from replaysvc_core.fields import Field, describe


class Card(NamedTuple):
    """A title, some lines of facts, and a table whose first row has its headings."""

    title: str
    facts: list[str]
    table: Sequence[Sequence[str]] = ()

    def text(self) -> str:
        rows = [[printable(cell) for cell in row] for row in self.table]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n  ".join([*map(printable, [self.title, *self.facts]), *lines])

    def html(self) -> str:
        def cells(tag: str, row: Sequence[str]) -> str:
            return "".join(f'<{tag} style="text-align:left">{html.escape(c)}</{tag}>' for c in row)

        rows = (f"<tr>{cells('td' if n else 'th', row)}</tr>" for n, row in enumerate(self.table))
        facts = "".join(f"<br>{html.escape(fact)}" for fact in self.facts)
        # Jupyter would set whatever lies between two dollar signs as a formula.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{html.escape(self.title)}</b>{facts}'
            f"</p><table>{''.join(rows)}</table></div>"
        )


class Shown(abc.ABC):
    """`print`, IPython and Jupyter show its card."""

    @abc.abstractmethod
    def _card(self) -> Card: ...

    def __str__(self) -> str:
        return self._card().text()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return self._card().html()


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def field_table(fields: Mapping[str, Field]) -> list[list[str]]:
    rows = [[name, describe(f.dtype, f.shape), f.role, remarks(f)] for name, f in fields.items()]
    return [["field", "type", "role", "notes"], *rows]


def remarks(field: Field) -> str:
    notes = {
        "optional": field.optional and not (field.derived or field.mutable),
        "mutable": field.mutable,
        "derived": field.derived,
        "per episode": field.per == "episode",
        field.kind.remark(field): True,
    }
    return ", ".join(note for note, applies in notes.items() if note and applies)
