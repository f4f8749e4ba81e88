"""Generate docs/api.md from the docstrings, with Griffe. Run it with `make docs`."""

import inspect
import re
from pathlib import Path
from textwrap import fill

import griffe
import griffe2md
import mdformat

import steer_kernels as sk

OUTPUT_PATH = Path(__file__).with_name("api.md")
INTRODUCTION = """\
<!-- Generated from the docstrings by `make docs`. Do not edit. -->

# The Python API

These are all the public names of `import steer_kernels as sk`; the modules under `steer_kernels` are
internal. A name loads on first use, so the import itself loads neither torch nor transformers. In shapes,
L counts layers, N counts pairs or texts, and D is the model's width.
"""
CONFIG = {
    "heading_level": 3,
    "members_order": "source",
    "show_root_full_path": False,
    "show_root_members_full_path": False,
    "show_object_full_path": False,
    "show_if_no_docstring": False,
    "show_bases": False,
    "summary": False,
    "line_length": 10_000,  # wrapping would need Black, and make the output depend on its presence
}
# Every exported name appears under the first title that lists its subpackage.
SECTIONS = {
    "Vectors that steer": ("tuning", "calibration", "elicitation", "evaluation", "scanning"),
    "Vectors that read": ("probing", "detection", "sweeps"),
    "Using a vector": ("steering", "generation", "baking"),
    "Activations and tensors": ("capturing", "fitting"),
    "Geometry": ("geometry",),
    "Files": ("datasets", "storage"),
    "Values": ("values", "report"),
    "Errors": ("errors",),
}


def find_definition(package, value):
    return package[f"{value.__module__.partition('.')[2]}.{value.__name__}"]


def add_options(package, function):
    """Replace `**keywords` by the options, as `accepts_options` does at run time."""
    definition = find_definition(package, function)
    declarations = find_definition(package, function.options_class).all_members
    *explicit, _ = definition.parameters
    parameters = {parameter.name: parameter for parameter in explicit}
    for name, parameter in inspect.signature(function).parameters.items():
        if name not in parameters:
            annotation, kind = declarations[name].annotation, griffe.ParameterKind.keyword_only
            parameters[name] = griffe.Parameter(name, annotation=annotation, kind=kind)
        if parameter.default is not parameter.empty:
            parameters[name].default = repr(parameter.default)
    definition.parameters = griffe.Parameters(*parameters.values())
    definition.docstring.value = function.__doc__


def render_name(package, name):
    value = getattr(sk, name)
    if hasattr(value, "options_class"):
        add_options(package, value)
    text = griffe2md.render_object_docs(find_definition(package, value), CONFIG)
    text = re.sub(r"(?s)(?<=</summary>\n)\s*(>>> .*?)\s*(?=</details>)", r"\n```pycon\n\1\n```\n\n", text)
    text = mdformat.text(text)
    text = re.sub(
        r"(?m)(?<=^```python\n)\w+\(.{100,}\)$",
        lambda line: fill(line[0], 100, subsequent_indent="    "),
        text,
    )
    # Most link targets are internal.
    return re.sub(r"\[(\*\*\w+\*\*|\w+(?:\[\w+\])?)\]\(#[\w.%]+\)", r"\1", text)


def render_reference():
    package = griffe.load(
        "steer_kernels",
        search_paths=[Path(sk.__file__).parents[1]],
        docstring_parser="google",
        docstring_options={"warnings": False, "returns_multiple_items": False, "returns_named_value": False},
    )
    sections = {title: [] for title in SECTIONS}
    titles = {subpackage: title for title, subpackages in SECTIONS.items() for subpackage in subpackages}
    for name in sorted(sk.__all__, key=lambda name: (name[0].isupper(), name)):
        sections[titles[getattr(sk, name).__module__.split(".")[1]]].append(name)
    index = "".join(
        f"- [{title}](#{title.lower().replace(' ', '-')}): {', '.join(f'`{name}`' for name in names)}\n"
        for title, names in sections.items()
    )
    body = [
        "\n".join([f"## {title}\n", *(render_name(package, name) for name in names)])
        for title, names in sections.items()
    ]
    return "\n".join([INTRODUCTION, index, *body])


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_reference(), encoding="utf-8")
