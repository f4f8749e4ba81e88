"""Directories of concepts for sweeps."""

import json
from pathlib import Path

from tests.support.models import PAIRS


def write_concepts(directory, count):
    directory.mkdir()
    for index in range(count):
        pairs = [(f"{index}: {calm}", f"{index}: {wild}") for calm, wild in PAIRS]
        (directory / f"c{index}.json").write_text(json.dumps(pairs))
    return directory


def read_directory(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.suffix != ".lock"}
