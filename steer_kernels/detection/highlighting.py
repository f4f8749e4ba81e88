"""Tokens on a background from white at score 0 to red at 1. Tokens are always escaped, never markup."""

import html
from collections.abc import Sequence
from itertools import groupby

from steer_kernels.detection.scorer import THRESHOLD
from steer_kernels.report.tables import escape_control_characters


def print_scored_tokens(heading: str, tokens: Sequence[str], scores: Sequence[float]) -> None:
    """Print coloured tokens. Without colour support, those above the threshold are enclosed in ⟦ and ⟧."""
    from rich.console import Console
    from rich.text import Text

    console = Console(soft_wrap=True, force_jupyter=False)
    text = Text(escape_control_characters(heading) + "\n")
    scored = zip((escape_control_characters(token, keep="\n") for token in tokens), scores, strict=True)
    if console.color_system and not console.no_color:
        text.append_tokens((token, f"#000000 on {_compute_colour(score)}") for token, score in scored)
    else:
        for is_flagged, run in groupby(scored, key=lambda item: item[1] > THRESHOLD):
            joined = "".join(token for token, _ in run)
            text.append(f"⟦{joined}⟧" if is_flagged and joined else joined)
    console.print(text)


def format_scored_tokens_html(heading: str, tokens: Sequence[str], scores: Sequence[float]) -> str:
    """Return an HTML paragraph of coloured tokens."""
    spans = "".join(
        f'<span style="color:#000;background:{_compute_colour(score)}">{_escape_html(token)}</span>'
        for token, score in zip(tokens, scores, strict=True)
    )
    # The classes keep MathJax from parsing a text with two dollar signs as a formula.
    start_tag = '<p class="tex2jax_ignore mathjax_ignore" style="white-space:pre-wrap">'
    return f"{start_tag}<b>{_escape_html(heading)}</b><br>{spans}</p>"


def _escape_html(text: str) -> str:
    return html.escape(escape_control_characters(text, keep="\n"))


def _compute_colour(score: float) -> str:
    green_and_blue = round(255 - 175 * min(max(score, 0), 1))
    return f"#ff{green_and_blue:02x}{green_and_blue:02x}"
