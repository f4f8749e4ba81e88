"""The page's HTML fragments. Every text from a visitor, a model or a file passes through `escape_text`."""

import html
from base64 import b64encode
from collections.abc import Sequence

import steer_kernels as sk
from steer_kernels.playground.session import ChatAnswer, ChatTurn, NamedVector
from steer_kernels.report.tables import escape_control_characters

_EMPTY_CHAT = (
    '<p class="hint">Send a message to compare the two answers. Then move a slider and press Regenerate.</p>'
)


def escape_text(text: object) -> str:
    return html.escape(escape_control_characters(text, keep="\n\t"))


def format_header(model_name: str) -> str:
    return f"<h1>steer_kernels playground</h1><span>{escape_text(model_name)}</span>"


def format_chat(turns: Sequence[ChatTurn]) -> str:
    """Return a grid with a row for each message, and below it a row for its two answers."""
    rows = "".join(
        f'<div class="user-message" dir="auto">{escape_text(turn.message)}</div>'
        + "".join(_format_answer(side, turn.answers[side]) for side in ("plain", "steered"))
        for turn in turns
    )
    return (
        '<div class="titles"><h2>Plain</h2><h2>Steered</h2></div>'
        f'<div class="scroller" tabindex="0"><div class="turns">{rows or _EMPTY_CHAT}</div></div>'
    )


def _format_answer(side: str, answer: ChatAnswer) -> str:
    labels = [
        f"{named.name} {strength:.0%} removed" if named.vector.removal_only else f"{named.name} {strength:+g}"
        for named, strength in answer.settings.strengths
    ] or ["no steering"]
    if detection := answer.detection:
        labels.append(f"{detection.trait} score {detection.score:.2f}")
    if answer.status in ("waiting", "stopped"):
        labels.append(answer.status)
    elif answer.status == "complete" and not answer.text.strip():
        labels.append("empty answer")
    text = _format_tokens(detection) if detection else escape_text(answer.text.strip())
    reasoning = answer.reasoning and f'<p class="reasoning" dir="auto">{escape_text(answer.reasoning)}</p>'
    footer = "".join(f"<span>{escape_text(label)}</span>" for label in labels)
    return (
        f'<div class="answer {side} {answer.status}">{reasoning}<p class="text" dir="auto">{text}</p>'
        f'<div class="labels">{footer}</div></div>'
    )


def _format_tokens(detection: sk.Detection) -> str:
    """Shade the scores from 0 to 1. Raw projections, from a vector without levels, span the whole range."""
    scores = detection.token_scores
    low, high = (0, 1) if detection.flagged is not None else (min(scores, default=0), max(scores, default=1))
    return "".join(
        f'<span class="token" style="--score:{(score - low) / (high - low or 1):.2f}" title="{score:.2f}">'
        f"{escape_text(token)}</span>"
        for token, score in zip(detection.tokens, scores, strict=True)
    )


def format_notice(text: object, is_error: bool = False) -> str:
    attributes = 'class="notice failure" role="alert"' if is_error else 'class="notice" role="status"'
    return f"<p {attributes}>{escape_text(text)}</p>"


def format_progress(description: str, count: int, total: int) -> str:
    text = f"{description}: {count} of {total}" if total else description
    return f'{format_notice(text)}<progress value="{count}" max="{total}"></progress>'


def format_downloads(vectors: Sequence[NamedVector]) -> str:
    """Each link embeds its file, so there is no address from which another visitor could fetch it."""
    return "".join(
        f'<a href="data:application/octet-stream;base64,{b64encode(named.file_bytes).decode()}" '
        f'download="{escape_text(named.path)}">Download {escape_text(named.path)}</a>'
        for named in vectors
        if named.file_bytes
    )
