"""Reduce results to comparable values, to tell whether an argument had an effect."""

import io
from collections.abc import Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from pathlib import Path

import torch

# A result that merely records an option does not show that the option had an effect.
RECORD_FIELDS = {"options", "encoding", "threshold_encoding", "kl_budget", "objective", "method"}


def describe_value(value, ignored_fields=()):
    """Return a nested structure of strings that is equal for equal values, NaN included."""
    if isinstance(value, torch.nn.Module) or hasattr(value, "get_vocab"):
        return type(value).__name__
    if hasattr(value, "savefig"):
        value.savefig(image := io.BytesIO(), format="raw", dpi=30)
        return image.getvalue()
    if hasattr(value, "tolist"):
        return repr(value.tolist())
    if is_dataclass(value):
        value = {f.name: getattr(value, f.name) for f in fields(value) if f.name not in ignored_fields}
    if isinstance(value, Mapping):
        return {repr(key): describe_value(item, ignored_fields) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [describe_value(item, ignored_fields) for item in value]
    return "a function" if callable(value) else repr(value)


@contextmanager
def record_input_ids(model):
    """Yield the list of the token ids of every forward pass."""
    batches = []
    with model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: batches.append(ids[0].tolist())
    ):
        yield batches


def read_tree(directory):
    paths = (path for path in Path(directory).rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}
