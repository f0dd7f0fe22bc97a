import re
import sys

import pytest


def test_off_a_terminal_there_are_twenty_plain_lines(fit, capsys):
    fit(100, verbose="auto")
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 20
    pattern = r"100/100 episodes - return \d\.\d\d - [\d,]+ steps/s - 0:00:00 left"
    assert re.fullmatch(pattern, lines[-1])


@pytest.mark.parametrize(("verbose", "lines"), [(0, 0), (2, 30)])
def test_verbose_chooses_silence_or_a_line_each_epoch(fit, capsys, verbose, lines):
    fit(60, verbose=verbose)
    assert len(capsys.readouterr().out.splitlines()) == lines


def test_on_a_terminal_there_is_a_bar_that_gives_the_cursor_back(fit, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    fit(8, verbose="auto")
    text = capsys.readouterr().out
    assert "━" in text and re.search(r"8/8 episodes - return .* steps/s - .* left", text)
    assert text.rfind("\x1b[?25h") > text.rfind("\x1b[?25l")
