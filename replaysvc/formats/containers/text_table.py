"""Tables whose cells are text: CSV as spreadsheets save it, and JSON Lines.

A file is read twice: once to see what each column holds, and once to convert it.
"""

import csv
import dataclasses
import io
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replaysvc.formats.columns import OPAQUE, Column, Table
from replaysvc.formats.containers.spool import Spool
from replaysvc.formats.job import Unreadable, need
from replaysvc.formats.names import ACTIONS, Says, plain, says
from replaysvc_core.arrays import Array
from replaysvc_core.checks import brief
from replaysvc_core.errors import InvalidInput
from replaysvc_core.strings import objects

# Whole numbers, which are held as floats because some cells are empty.
WHOLE = np.dtype(np.float64, metadata={"whole": True})
_HEAD_CHARACTERS, _HEAD_ROWS = 1 << 20, 50
_BLOCK_BYTES, _JSON_ROWS = 1 << 20, 4096
_EMPTY = ["", "na", "n/a", "#n/a", "nan", "null", "none"]
_TRUE, _FALSE = ["true", "yes"], ["false", "no"]
_DECIMAL = r"^[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|inf|infinity)$"
# It may be a thousand times what it seems.
_GROUPED = r"^[-+]?[1-9]\d{0,2},\d{3}$"
# With separators of thousands, a unit or brackets.
_FORMATTED = r"^[-(]?[$€£]? ?-?\d[\d.,' \x{a0}\x{202f}]*[ \x{a0}]?[-)%€]?$"
_LIST = r"""^[\[(][\s\[("']*([-+.\d]|nan|null|none|n/a|inf|true|false).*[\])]$"""
_DATE = r"^\d+\.\d+\.\d{4}$|^\d\d\.\d\d\.\d\d$"
# Each column's cells, as an Arrow array of strings.
Block = dict[str, Any]


@dataclasses.dataclass
class _Survey:
    """What one column's cells are. For each kind of cell: how many, and the first with its row."""

    counts: dict[str, int] = dataclasses.field(default_factory=dict)
    examples: dict[str, str] = dataclasses.field(default_factory=dict)
    first_list: str = ""

    def add(self, cells: Any, start: int) -> None:
        compute, low = need("pyarrow.compute", "arrow"), _lowered(cells)

        def like(pattern: str) -> Array:
            return np.asarray(compute.match_substring_regex(low, pattern))

        empty, flag, number = _among(low, _EMPTY), _among(low, _TRUE + _FALSE), like(_DECIMAL)
        listed = like(_LIST) & ~like(r"^\([\d.,]+\)$")
        other, comma = ~(empty | flag | number | listed), number & like(",")
        kinds = {"empty": empty, "flag": flag, "number": number, "list": listed, "text": other}
        kinds["fraction"] = number & ~like(r"^[-+]?\d{1,19}([.,]0*)?$")
        kinds["long"] = number & like(r"^[-+]?\d{16,19}$")
        kinds["point"], kinds["comma"] = number & like(r"\."), comma
        kinds["sure comma"] = comma & ~like(_GROUPED) if comma.any() else comma
        kinds["formatted"] = other & like(_FORMATTED) & ~like(_DATE) if other.any() else other
        for kind, found in kinds.items():
            if count := int(found.sum()):
                at = int(found.argmax())
                self.counts[kind] = self.counts.get(kind, 0) + count
                self.examples.setdefault(
                    kind, f"{brief(cells[at].as_py())} in row {start + at + 1}"
                )
        if not self.first_list and listed.any():
            self.first_list = low[int(listed.argmax())].as_py()

    def kind(self) -> str:
        """What most of its cells are."""
        return max(("text", "number", "flag", "list"), key=lambda kind: self.counts.get(kind, 0))


def read_text(path: Path) -> Table:
    """A column that cannot be converted raises when it is read, so that it can be left out."""
    blocks = _csv_blocks if path.suffix.lower() in (".csv", ".tsv") else _json_blocks
    surveys: dict[str, _Survey] = {}
    try:
        rows = 0
        for block in blocks(path):
            for name, cells in block.items():
                surveys.setdefault(name, _Survey({"empty": rows} if rows else {})).add(cells, rows)
            for name in surveys.keys() - block.keys():
                surveys[name].counts["empty"] = 1
            rows += len(next(iter(block.values())))
    except UnicodeDecodeError:
        raise InvalidInput("it is not UTF-8 text: save it again as UTF-8") from None
    if not rows:
        raise InvalidInput("it holds no rows")
    surveys = {n: s for n, s in surveys.items() if n.strip() or s.counts.keys() != {"empty"}}
    problems = {name: _problem(survey, surveys) for name, survey in surveys.items()}
    spools = {name: Spool() for name in surveys}
    for block in blocks(path):
        blank = need("pyarrow", "arrow").repeat("", len(next(iter(block.values()))))
        for name in (name for name in surveys if not problems[name]):
            try:
                spools[name].add(_converted(name, block.get(name, blank), surveys[name]))
            except ValueError as error:
                problems[name] = f"cannot be read as numbers ({error})"
    table = {}
    for name, problem in problems.items():
        column = _refusing(path, name, problem, rows) if problem else spools[name].column()
        if surveys[name].counts.keys() == {"empty"}:
            column = Column(OPAQUE, (), rows, lambda start, stop: np.zeros(stop - start, OPAQUE))
        table[name.strip() or "index"] = column
    return table


def _refusing(path: Path, name: str, problem: str, rows: int) -> Column:
    def refuse(start: int, stop: int) -> Array:
        raise Unreadable(path.name, f"column {brief(name)} {problem}")

    return Column(np.dtype(np.float64), (), rows, refuse)


def _problem(survey: _Survey, surveys: dict[str, _Survey]) -> str:
    kind, examples = survey.kind(), survey.examples
    if "formatted" in examples and (
        kind != "text" or survey.counts["formatted"] > survey.counts["text"] / 2
    ):
        return f"has {examples['formatted']}: save numbers without units or separators of thousands"
    if kind == "text":
        return ""
    for other in ("text", "list", "number") if kind != "flag" else ("text", "list", "fraction"):
        if other != kind and other in examples:
            return f"has {examples[other]}, among cells such as {examples[kind]}"
    if "comma" in examples:
        numbers = [s.examples for s in surveys.values() if s.kind() == "number"]
        if point := next((found["point"] for found in numbers if "point" in found), None):
            return f"has {examples['comma']}, but the table also has {point}: use one decimal mark"
        if not any("sure comma" in found for found in numbers):
            return (
                f"has {examples['comma']}, whose comma may mark decimals or thousands: save "
                "numbers with a decimal point, and without separators of thousands"
            )
    return ""


def _converted(name: str, cells: Any, survey: _Survey) -> Array:
    compute, kind, counts = need("pyarrow.compute", "arrow"), survey.kind(), survey.counts
    if kind == "text":
        return objects(cells.to_pylist())
    low = _lowered(cells)
    empty = _among(low, _EMPTY)
    if kind == "list":
        items = compute.utf8_trim_whitespace(
            compute.replace_substring_regex(low, r"[\[\](),\"']", " ")
        )
        lists, shape = (
            compute.utf8_split_whitespace(items.filter(~empty)),
            _shape(survey.first_list),
        )
        if len(lists) and lists.value_lengths().unique().to_pylist() != [np.prod(shape)]:
            raise ValueError(f"not every list has the {np.prod(shape)} numbers of the first")
        block = np.full((len(cells), *shape), np.nan)
        block[~empty] = _floats(lists.flatten()).reshape(-1, *shape)
        return block
    low = compute.replace_substring(low, ",", ".")
    if kind == "flag" and "empty" not in counts:
        return _floats(low).astype(bool)
    # A spreadsheet saves 1.0 as 1, so how a number is spelled must not decide its type.
    counts_things = plain(name) in ACTIONS or says(name) in (
        Says.EPISODE,
        Says.ENVIRONMENT,
        Says.STEP,
    )
    if "fraction" in counts or not (counts_things or "long" in counts):
        return _floats(low)
    if "empty" in counts:
        return _floats(low).view(WHOLE)
    return np.asarray(compute.replace_substring_regex(low, r"^\+|\.0*$", "").cast("int64"))


def _floats(low: Any) -> Array:
    compute = need("pyarrow.compute", "arrow")
    for words, value in ((_EMPTY, "nan"), (_TRUE, "1"), (_FALSE, "0")):
        low = compute.if_else(_among(low, words), value, low)
    return np.asarray(low.cast("float64"))


def _shape(cell: str) -> tuple[int, ...]:
    """Of a list as JSON, Python or numpy writes it."""
    depth, opened, items = 0, [1], 0
    for token in cell.translate({ord(c): f" {c} " for c in "[]()"} | {ord(","): " "}).split():
        depth += (token in "[(") - (token in "])")
        if token in "[(" and depth > 1:
            opened += [0] * (depth - len(opened))
            opened[depth - 1] += 1
        items += token not in "[]()"
    return tuple(inner // outer for outer, inner in itertools.pairwise([*opened, items]))


def _lowered(cells: Any) -> Any:
    compute = need("pyarrow.compute", "arrow")
    return compute.replace_substring(compute.ascii_lower(cells), "\N{MINUS SIGN}", "-")


def _among(cells: Any, words: list[str]) -> Array:
    arrow = need("pyarrow", "arrow")
    return np.asarray(need("pyarrow.compute", "arrow").is_in(cells, arrow.array(words)))


def _header(path: Path) -> tuple[str, int, list[str]]:
    """The delimiter, the number of lines before the rows, and the columns' names."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        head = file.read(_HEAD_CHARACTERS)
    found = []
    for delimiter in ",;\t|":
        reader = csv.reader(
            io.StringIO(head, newline=""), delimiter=delimiter, skipinitialspace=True
        )
        for row in itertools.islice(reader, _HEAD_ROWS):
            names = [cell.strip() for cell in row]
            words = sum(name[:1].isalpha() or name[:1] == "_" for name in names)
            # A title above it has fewer words, and a row below it no more.
            found.append((words, -reader.line_num, delimiter, names))
    words, line, delimiter, names = max(found, key=lambda f: f[:2], default=(0, 0, "", []))
    if words < 2:
        raise InvalidInput("none of its first lines names two or more columns")
    if twice := {name for name in names if name and names.count(name) > 1}:
        raise InvalidInput(f"it has two columns named {brief(min(twice))}")
    return delimiter, -line, names


def _csv_blocks(path: Path) -> Iterator[Block]:
    arrow, reader, compute = (need(f"pyarrow{part}", "arrow") for part in ("", ".csv", ".compute"))
    delimiter, lines, given = _header(path)
    # Columns without a name differ by their numbers of spaces.
    names = [name or " " * at for at, name in enumerate(given)]
    odd: list[Any] = []

    def on_odd_row(row: Any) -> str:
        odd[:] = [row]
        return "error" if row.text.strip(f'{delimiter} \t"\x1a') else "skip"

    try:
        for batch in reader.open_csv(
            path,
            reader.ReadOptions(
                use_threads=False, block_size=_BLOCK_BYTES, skip_rows=lines, column_names=names
            ),
            reader.ParseOptions(
                delimiter=delimiter, newlines_in_values=True, invalid_row_handler=on_odd_row
            ),
            reader.ConvertOptions(column_types=dict.fromkeys(names, arrow.binary())),
        ):
            columns = [compute.utf8_trim_whitespace(_as_text(cells)) for cells in batch.columns]
            # Empty rows are left out, and headers that came with files which were put together.
            blank = np.all([_among(cells, [""]) for cells in columns], 0)
            header = np.all([_among(c, [n]) for c, n in zip(columns, given, strict=True)], 0)
            if (kept := ~(blank | header)).any():
                yield {name: cells.filter(kept) for name, cells in zip(names, columns, strict=True)}
    except arrow.ArrowInvalid:
        if not odd:
            raise
        raise InvalidInput(
            f"the line {brief(odd[0].text)} has {odd[0].actual_columns} cells, where the header "
            f"has {len(names)}"
        ) from None


def _as_text(cells: Any) -> Any:
    try:
        return cells.cast("string")
    except ValueError:
        raise InvalidInput("it is not UTF-8 text: save it again as UTF-8") from None


def _json_blocks(path: Path) -> Iterator[Block]:
    arrow, rows = need("pyarrow", "arrow"), (dict(_cells("", row)) for row in _json_rows(path))
    while some := list(itertools.islice(rows, _JSON_ROWS)):
        if names := dict.fromkeys(name for row in some for name in row):
            yield {name: arrow.array([row.get(name, "") for row in some]) for name in names}


def _json_rows(path: Path) -> Iterator[dict[str, Any]]:
    """The objects of a file that has one on each line, or one list of them."""
    with path.open(encoding="utf-8-sig") as file:
        is_list = file.read(4096).lstrip().startswith("[")
        file.seek(0)
        for number, line in enumerate([file.read()] if is_list else file):
            try:
                rows = json.loads(line) if is_list else [json.loads(line)] if line.strip() else []
            except json.JSONDecodeError as error:
                where = number + error.lineno if is_list else number + 1
                raise InvalidInput(
                    f"line {where} is not JSON ({error.msg}); each line should be a step's object"
                ) from None
            if not all(isinstance(row, dict) for row in rows):
                raise InvalidInput(f"line {number + 1} has JSON that is not a step's object")
            yield from rows


def _cells(prefix: str, row: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in row.items():
        if isinstance(value, dict):
            yield from _cells(f"{prefix}{key}/", value)
        elif value is not None:
            yield (
                prefix + key.strip(),
                value.strip() if isinstance(value, str) else json.dumps(value),
            )
