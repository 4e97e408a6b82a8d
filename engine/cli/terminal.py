"""Terminal output. Names and paths are never interpreted as markup. Main thread."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")


class CommandError(click.ClickException):
    """A user error, which ends the command without a traceback."""

    def format_message(self) -> str:
        return escape_text(self.message)


def escape_text(text: object) -> str:
    """Return ``text`` on one line, with control characters escaped."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def format_error(error: BaseException) -> str:
    """Return the message of ``error`` without the graph name, which the user never chose."""
    return str(error).removeprefix("graph 'model': ")


def format_shapes(shapes: Mapping[str, Sequence[int]]) -> str:
    return ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items()) or "none"


def print_line(text: str = "") -> None:
    click.echo(escape_text(text))


def print_error(text: str) -> None:
    print(
        "Error:", escape_text(text), file=sys.stderr
    )  # a progress bar intercepts print, but not echo


def print_warning(text: str) -> None:
    click.echo(f"Warning: {escape_text(text)}", err=True)


def print_json(document: Any) -> None:
    click.echo(json.dumps(document, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(text, overflow="fold") for text in headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(escape_text(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


@contextlib.contextmanager
def show_progress(label: str, step_count: int) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each step. The bar is shown if stderr is a terminal."""
    if not sys.stderr.isatty():
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    console = Console(stderr=True, markup=False, highlight=False)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=step_count)
        yield lambda: bar.advance(task)
