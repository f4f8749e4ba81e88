import io

from steer_kernels.report.progress import create_progress_bar, suppress_progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def render_progress(monkeypatch, seconds):
    """Return the terminal's content after work that took `seconds`."""
    clock = [0.0]
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    monkeypatch.setattr("tqdm.std.time", lambda: clock[0])
    with create_progress_bar(4, "Working") as bar:
        clock[0] += seconds
        bar.update(2)
    return terminal.getvalue()


def test_only_long_work_shows_a_bar(monkeypatch):
    assert render_progress(monkeypatch, 0.5) == ""
    assert "Working:  50%" in render_progress(monkeypatch, 2)


def test_suppress_progress_hides_the_bar(monkeypatch):
    with suppress_progress():
        assert render_progress(monkeypatch, 2) == ""
