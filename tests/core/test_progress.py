import io

from rich.console import Console

from framework.core import progress
from framework.core.console import say


def test_time_left_counts_only_this_starts_steps(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    with progress.ProgressBar("train", total=100, done=50) as bar:
        for now[0] in (6.0, 12.0, 18.0):
            bar.advance(note="loss 1")
    assert capsys.readouterr().err == "train 52/100  0:04:48 left  loss 1\n"


def test_a_terminal_gets_a_bar(monkeypatch):
    screen = io.StringIO()
    terminal = Console(file=screen, force_terminal=True, force_interactive=True, width=80)
    monkeypatch.setattr(progress, "stderr_console", lambda: terminal)
    with progress.ProgressBar("train", total=4) as bar:
        with progress.ProgressBar("eval", total=2) as inner:
            inner.advance()
        bar.advance(note="[red]loss")
    assert all(part in screen.getvalue() for part in ("1/4", "left", "[red]loss"))


def test_users_text_stays_text(capsys):
    say("[bold]x[/bold] :smile: \x1b[2J")
    assert capsys.readouterr().err == "[bold]x[/bold] :smile: \\x1b[2J\n"
