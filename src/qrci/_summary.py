"""Number formats, and a table with a title, facts and notes, rendered as text, HTML or LaTeX."""

import html
import math
import re
import textwrap
import unicodedata
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html.entities import name2codepoint
from itertools import accumulate, batched, zip_longest

type _Row = Sequence[str]
# A table's header and its rows.
type TableCells = tuple[_Row, Sequence[_Row]]

# The Greek letters that have a LaTeX command. pdflatex rejects them as Unicode characters.
_GREEK_COMMANDS = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
)
_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"[": "{[}", "]": "{]}", "*": "{*}", "\n": " "}
    | {chr(name2codepoint[name]): rf"$\{name}$" for name in _GREEK_COMMANDS.split()}
)
# The approximate capacity of a page of LaTeX's article class, in \small characters and in rows.
_MAX_LATEX_WIDTH, _MAX_LATEX_ROWS = 78, 36
_LATEX_COLUMN_SPACING = 2

# Widths in the text format are in terminal columns.
_MAX_TEXT_WIDTH = 100
_TEXT_COLUMN_SPACING = 3
# Below a narrow table, notes extend to this width so that they take few lines.
_MIN_NOTE_WIDTH = 60
# A wrapped label is hard to read below the minimum, and crowds out the values above the maximum.
_MIN_LABEL_WIDTH, _MAX_LABEL_WIDTH = 24, 40
# Control characters would break the alignment: whitespace becomes a space, and others an escape.
_CONTROL_ESCAPES = {
    code: " " if chr(code).isspace() else f"\\x{code:02x}"
    for code in (*range(0x20), *range(0x7F, 0xA0), 0x2028, 0x2029)
}


def format_number(value: float, digits: int = 4) -> str:
    """Format a number of any magnitude with at least ``digits`` significant digits."""
    if not math.isfinite(value) or not value:
        return "" if math.isnan(value) else f"{value + 0:g}"
    if not 1e-4 <= abs(value) < 1e9:
        return f"{value:.{digits - 1}e}"
    return f"{value:.{max(digits - 1 - math.floor(math.log10(abs(value))), 0)}f}"


def format_interval(estimate: float, lower: float, upper: float) -> list[str]:
    """Format an estimate and its interval with enough digits to distinguish the three values."""
    ratio = abs(estimate) / (upper - lower) if upper > lower else 0
    digits = min(3 + math.ceil(math.log10(max(ratio, 10))), 15)
    return [format_number(value, digits) for value in (estimate, lower, upper)]


def format_confidence_level(alpha: float) -> str:
    """Format the confidence level ``1 - alpha`` as a percentage."""
    return f"{100 * (1 - alpha):.10g}%"


def format_pvalue(value: float) -> str:
    """Format a p-value. One below 0.001 is shown as that bound, never as zero."""
    return "" if math.isnan(value) else "<0.001" if value < 0.001 else f"{value:.3f}"


@dataclass(frozen=True, repr=False)
class Summary:
    """A formatted table of results. It prints as text, and displays as HTML in a notebook.

    Attributes
    ----------
    title : str
    facts : dict
        Names and values, shown above the table.
    header : sequence of str
        The column headings.
    rows : sequence of sequence of str
        The cells. The first of each row is its label.
    notes : sequence of str
        Paragraphs, shown below the table.
    extra_tables : sequence of (header, rows)
        Tables that follow the first, such as that of an additive model's smooths.
    """

    title: str
    facts: dict[str, str]
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()
    extra_tables: Sequence[TableCells] = ()

    @property
    def _tables(self) -> list[TableCells]:
        """All the tables, without an empty first one if there are others."""
        has_first = bool(self.rows or not self.extra_tables)
        return [*[(self.header, self.rows)] * has_first, *self.extra_tables]

    def as_text(self) -> str:
        """Return the summary as plain text, at most 100 terminal columns wide.

        A wider table is split into panels that repeat the row labels. Long labels, cells, facts
        and notes are wrapped, never truncated.
        """
        fact_lines = _render_facts(self.facts)
        min_width = max(map(_measure_width, fact_lines), default=0)
        width = max(_render_table(*table, min_width)[0] for table in self._tables)
        table_lines = [line for table in self._tables for line in _render_table(*table, width)[1]]
        note_width = max(width, _MIN_NOTE_WIDTH)
        note_lines = (line for note in self.notes for line in _wrap_text(note, note_width))
        title_lines, rule = _wrap_text(self.title, _MAX_TEXT_WIDTH), "=" * width
        return "\n".join([*title_lines, rule, *fact_lines, *table_lines, rule, *note_lines])

    def as_html(self) -> str:
        """Return the summary as HTML."""
        fact_rows = _tabulate_facts(self.facts)
        return "\n".join(
            [
                # These classes stop MathJax from parsing dollar signs as math delimiters.
                '<div class="tex2jax_ignore mathjax_ignore">',
                f"<p><b>{html.escape(self.title)}</b></p>\n<table>",
                *(_render_html_row(row, ["th", "td"] * 2, ["left"] * 4) for row in fact_rows),
                "</table>",
                *(_render_html_table(*table) for table in self._tables),
                *(f"<p>{html.escape(note)}</p>" for note in self.notes),
                "</div>",
            ]
        )

    def as_latex(self) -> str:
        """Return the summary as LaTeX that requires no package."""
        fact_rows = _tabulate_facts(self.facts)
        tabulars = [page for table in self._tables for page in _render_latex_pages(*table)]
        return "\n".join(
            [
                r"\begin{center}",
                r"\small\renewcommand{\arraystretch}{1.1}",
                rf"\textbf{{{escape_latex(self.title)}}}\par\medskip",
                r"\begin{tabular}{llll}",
                *(_join_latex_cells(*map(escape_latex, row)) for row in fact_rows),
                r"\end{tabular}\par\medskip",
                *tabulars,
                *(rf"\par{{\footnotesize {escape_latex(note)}}}" for note in self.notes),
                r"\end{center}",
            ]
        )

    def __repr__(self) -> str:
        return self.as_text()

    def _repr_html_(self) -> str:
        return self.as_html()


def _tabulate_facts(facts: dict[str, str]) -> list[_Row]:
    """Return the facts in two columns, as rows of (name, value, name, value)."""
    pairs = [(f"{name}:", value) for name, value in facts.items()]
    row_count = (len(pairs) + 1) // 2
    halves = zip_longest(pairs[:row_count], pairs[row_count:], fillvalue=("", ""))
    return [(*left, *right) for left, right in halves]


def _split_into_panels(
    widths: Sequence[int], label_count: int, spacing: int, max_width: float
) -> list[list[int]]:
    """Return the column indices of each panel, all starting with the ``label_count`` labels."""
    label_columns = range(label_count)
    panels = [list(label_columns)]
    for column in range(label_count, len(widths)):
        width = sum(widths[j] + spacing for j in panels[-1]) + widths[column]
        if width > max_width and len(panels[-1]) > label_count:
            panels.append(list(label_columns))
        panels[-1].append(column)
    return panels


def _select_columns(rows: Sequence[_Row], columns: Sequence[int]) -> list[_Row]:
    return [[row[j] for j in columns] for row in rows]


def _measure_columns(rows: Sequence[_Row]) -> list[int]:
    return [max(map(_measure_width, column)) for column in zip(*rows, strict=True)]


def _measure_width(text: str) -> int:
    """Return the number of terminal columns that ``text`` takes after `_CONTROL_ESCAPES`."""
    if text.isascii() and text.isprintable():
        return len(text)
    return sum(map(_measure_character, text.translate(_CONTROL_ESCAPES)))


def _measure_character(character: str) -> int:
    # The range is Hangul's vowels and final consonants, which join the preceding initial consonant.
    if unicodedata.category(character) in ("Mn", "Me", "Cf") or "\u1160" <= character <= "\u11ff":
        return 0
    return 2 if unicodedata.east_asian_width(character) in ("W", "F") else 1


def _wrap_text(text: str, width: int, indent: str = "") -> list[str]:
    """Wrap ``text`` to ``width`` terminal columns, with ``indent`` before continuation lines."""
    text = text.translate(_CONTROL_ESCAPES)
    if _measure_width(text) <= width:
        return [text]
    lines: list[str] = []
    while text := text.lstrip():
        prefix = indent if lines else ""
        # textwrap counts characters, so convert the width to a character count for each line.
        offsets = list(accumulate(map(_measure_character, text[: 8 * width])))
        count = max(bisect_right(offsets, width - len(prefix)), 1)
        line = textwrap.wrap(text[: 3 * count], count)[0]
        lines.append(prefix + line)
        text = text[len(line) :]
    return lines or [""]


def _align_cells(cells: _Row, widths: Sequence[int], left_count: int, spacing: int) -> str:
    """Join ``cells`` into a line. The first ``left_count`` align left, and the others right."""
    padded = []
    for j, (cell, width) in enumerate(zip(cells, widths, strict=True)):
        padding = " " * (width - _measure_width(cell))
        padded.append(cell + padding if j < left_count else padding + cell)
    return (" " * spacing).join(padded).rstrip()


def _wrap_rows(rows: Sequence[_Row], widths: Sequence[int]) -> Iterator[_Row]:
    """Yield the cells of each line. A wrapped label continues beside unlabelled rows below it."""
    blank_cells = [""] * (len(widths) - 1)
    label_lines: list[str] = []
    for label, *cells in rows:
        if label:
            yield from ([line, *blank_cells] for line in label_lines)
            label_lines = _wrap_text(label, widths[0], indent="  ")
        wrapped_cells = map(_wrap_text, cells, widths[1:], strict=True)
        for line in list(zip_longest(*wrapped_cells, fillvalue="")) or [()]:
            yield [label_lines.pop(0) if label_lines else "", *line]
    yield from ([line, *blank_cells] for line in label_lines)


def _render_facts(facts: dict[str, str]) -> list[str]:
    """Return the facts in two columns if they fit, and otherwise wrapped in one column."""

    def render_rows(rows: Sequence[_Row], widths: Sequence[int]) -> list[str]:
        lines = _wrap_rows(rows, widths)
        return [_align_cells(line, widths, len(widths), _TEXT_COLUMN_SPACING) for line in lines]

    rows = _tabulate_facts(facts)
    lines = render_rows(rows, _measure_columns(rows))
    if all(_measure_width(line) <= _MAX_TEXT_WIDTH for line in lines):
        return lines
    rows = [(f"{name}:", value) for name, value in facts.items()]
    name_width = min(_measure_columns(rows)[0], _MAX_LABEL_WIDTH)
    return render_rows(rows, [name_width, _MAX_TEXT_WIDTH - _TEXT_COLUMN_SPACING - name_width])


def _limit_column_widths(widths: Sequence[int], label_count: int) -> list[int]:
    """Reduce ``widths`` until the label columns and any one value column fit on a line."""
    spacing = _TEXT_COLUMN_SPACING
    other_labels = [min(width, _MIN_LABEL_WIDTH) for width in widths[1:label_count]]
    values = widths[label_count:]
    available = _MAX_TEXT_WIDTH - sum(width + spacing for width in other_labels)
    # In order of preference: wrap the labels, split the table into panels, wrap the values.
    max_label_width = available - sum(width + spacing for width in values)
    if max_label_width < _MIN_LABEL_WIDTH:
        remainder = available - spacing - max(values)
        max_label_width = min(max(remainder, _MIN_LABEL_WIDTH), _MAX_LABEL_WIDTH)
    label_width = min(widths[0], max_label_width)
    max_value_width = available - spacing - label_width
    return [label_width, *other_labels, *(min(width, max_value_width) for width in values)]


def _render_table(header: _Row, rows: Sequence[_Row], min_width: int) -> tuple[int, list[str]]:
    """Return the width of the rules and the lines of all panels, spread to fill ``min_width``."""
    # In a table with a row for each term and tau, both columns are needed to identify a row.
    label_count = 2 if list(header[1:2]) == ["tau"] else 1
    widths = _measure_columns([header, *rows])
    if sum(widths) + _TEXT_COLUMN_SPACING * (len(widths) - 1) > _MAX_TEXT_WIDTH:
        widths = _limit_column_widths(widths, label_count)
    panels = _split_into_panels(widths, label_count, _TEXT_COLUMN_SPACING, _MAX_TEXT_WIDTH)
    # For each panel, the total width of its columns and the number of spaces between them.
    sizes = [(sum(widths[j] for j in panel), len(panel) - 1) for panel in panels]
    width = max(min_width, *(total + _TEXT_COLUMN_SPACING * count for total, count in sizes))
    spacing = min((width - total) // max(count, 1) for total, count in sizes)
    lines = []
    for panel in panels:
        panel_widths = [widths[j] for j in panel]
        for section in ([header], rows):
            wrapped = _wrap_rows(_select_columns(section, panel), panel_widths)
            lines.append("-" * width)
            lines += [_align_cells(cells, panel_widths, 1, spacing) for cells in wrapped]
    return width, lines


def _render_html_row(cells: _Row, tags: Sequence[str], alignments: Sequence[str]) -> str:
    elements = (
        f'<{tag} style="text-align:{alignment}">{html.escape(cell)}</{tag}>'
        for cell, tag, alignment in zip(cells, tags, alignments, strict=True)
    )
    return f"<tr>{''.join(elements)}</tr>"


def _render_html_table(header: _Row, rows: Sequence[_Row]) -> str:
    value_count = len(header) - 1
    alignments = ["left", *["right"] * value_count]
    heading = _render_html_row(header, ["th"] * len(alignments), alignments)
    body = (_render_html_row(row, ["th", *["td"] * value_count], alignments) for row in rows)
    return "\n".join([f"<table>\n<thead>{heading}</thead>", "<tbody>", *body, "</tbody>\n</table>"])


def escape_latex(text: str) -> str:
    """Escape ``text`` so that LaTeX typesets it literally."""
    return text.translate(_LATEX_ESCAPES)


def _format_latex_number(cell: str) -> str:
    """Typeset minus signs in math mode, and stars at zero width so that the digits align."""
    text = (cell := cell.rstrip()).rstrip("*")
    stars = cell[len(text) :]
    text = re.sub(r"(?<!\w)-(?=\d)", "$-$", escape_latex(text))
    return text + (rf"\rlap{{$^{{{stars}}}$}}" if stars else "")


def _join_latex_cells(*cells: str) -> str:
    return " & ".join(cells) + r" \\"


def _render_latex_pages(header: _Row, rows: Sequence[_Row]) -> Iterator[str]:
    """Yield a tabular environment for each part of a table that fits on a page."""
    # Only a table with a column for each tau is split: LaTeX's widths are approximate, and any
    # other table has few columns.
    max_width = _MAX_LATEX_WIDTH - _LATEX_COLUMN_SPACING if header[0] == "tau" else math.inf
    widths = _measure_columns([header, *rows])
    for panel in _split_into_panels(widths, 1, _LATEX_COLUMN_SPACING, max_width):
        for page in list(batched(rows, _MAX_LATEX_ROWS, strict=False)) or [()]:
            yield _render_latex_tabular(_select_columns([header, *page], panel))


def _render_latex_tabular(table: Sequence[_Row]) -> str:
    """Return a tabular environment for ``table``, whose first row is the header."""
    header, *rows = table
    # Stars extend into the space after their column.
    has_stars = (any(row[j].endswith("*") for row in rows) for j in range(1, len(header)))
    alignments = "".join(r"r@{\hspace{2em}}" if is_starred else "r" for is_starred in has_stars)
    heading = _join_latex_cells(*map(escape_latex, header))
    body = (_join_latex_cells(escape_latex(r[0]), *map(_format_latex_number, r[1:])) for r in rows)
    begin, end = rf"\begin{{tabular}}{{l{alignments}}}", r"\end{tabular}\par\smallskip"
    return "\n".join([begin, r"\hline", heading, r"\hline", *body, r"\hline", end])
