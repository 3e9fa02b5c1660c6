"""Progress bars."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn

from resect.cli.render import plain
from resect.requests import OnProgress
from resect.v1 import surgery_pb2 as pb


@contextmanager
def progress_bars(console: Console) -> Iterator[OnProgress]:
    """A callback that draws one bar a stage. Off a terminal, it prints each stage's name once."""
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    stages: dict[str, TaskID] = {}
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bars:

        def draw(progress: pb.Progress) -> None:
            if progress.stage not in stages:
                for earlier in stages.values():
                    bars.update(earlier, completed=1)
                stages[progress.stage] = bars.add_task(plain(progress.stage).plain, total=1)
                if not console.is_terminal:
                    console.print(plain(f"{progress.stage}..."))
            bars.update(stages[progress.stage], completed=progress.fraction)

        yield draw
