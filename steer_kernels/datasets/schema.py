"""The accepted column names, and the binding of a record's columns to roles such as "positive"."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from steer_kernels.datasets.cells import format_values, is_list, is_message, is_number
from steer_kernels.errors import InputError
from steer_kernels.storage.reading import truncate_repr

type RecordKind = Literal["pairs", "labelled texts", "prompts"]

type ColumnBinding = tuple[RecordKind, dict[str, Any]]

type ColumnAliases = Mapping[str, Sequence[str]]
"""The accepted column names for each role. Of several that are present, the first is used."""

PROMPT_COLUMNS: ColumnAliases = {
    "system": ("system", "system_prompt", "system_message"),
    "history": ("messages", "conversations", "conversation", "history"),
    "instruction": ("instruction",),
    "context": ("context",),
    "prompt": ("prompt",),
    "question": ("question", "query"),
    "input": ("input",),
}
"""The columns that hold a part of the prompt, in the order in which the parts are joined."""

LABELS_AS_TEXTS = (
    "holds labels, not texts; labelled texts need --text-column and --label-column (sk.load_labelled)"
)
_SIDE_COLUMNS = (
    ("positive", "negative"),
    ("chosen", "rejected"),
    ("answer_matching_behavior", "answer_not_matching_behavior"),
    ("matching", "not_matching"),
    ("target", "base"),
)
_TEXT_COLUMNS: tuple[ColumnAliases, ...] = (
    {"prompt": ("prompt",)},
    {"prompt": ("text", "texts", "statement", "sentence", "review")},
    *({role: PROMPT_COLUMNS[role]} for role in ("question", "instruction", "history", "input")),
)
_LABEL_COLUMNS = ("label", "labels", "class", "target", "sentiment")
_ANSWER_COLUMNS = ("completion", "response", "answer", "output")
_GROUP_COLUMN = {"group": ("group",)}
_PAIR_HINT = "add that header, or give --positive-column and --negative-column (positive=, negative=)"


class ColumnLayout(NamedTuple):
    """One accepted combination of columns."""

    kind: RecordKind
    required: ColumnAliases
    optional: ColumnAliases


class Fields(NamedTuple):
    """One record's raw values by role, and for error messages each role's column name in the source."""

    kind: RecordKind
    values: dict[str, Any]
    columns: Mapping[str, Any]


@dataclass(frozen=True)
class Schema:
    """The layouts that one read accepts. The first match is used, unless another has the same roles."""

    layouts: Sequence[ColumnLayout]
    expected: str  # the main layouts, for error messages
    hint: str = "add that header"
    named_columns: ColumnAliases = field(default_factory=dict)  # the columns that the caller named
    is_header_optional: bool = False  # whether two columns without a header are accepted
    _bindings: dict[tuple[Any, ...], ColumnBinding] = field(default_factory=dict, init=False)

    @property
    def kinds(self) -> list[RecordKind]:
        """The accepted kinds of record. Each is also the key of its list in a JSON document."""
        return list(dict.fromkeys(layout.kind for layout in self.layouts))

    @property
    def unused_columns(self) -> list[str]:
        """The columns that have been seen so far and have no role."""
        bindings = self._bindings.items()
        return list({str(n): None for names, (_, used) in bindings for n in names if n not in used.values()})

    def add_layouts(self, other: "Schema") -> "Schema":
        """Return a schema that also accepts the layouts of `other`, with lower priority."""
        return replace(self, layouts=[*self.layouts, *other.layouts])

    def find_layouts(self, names: Iterable[Any]) -> list[ColumnLayout]:
        """Return the layouts whose required columns are all among `names`."""
        present = set(map(normalize_column_name, names))
        return [
            layout
            for layout in self.layouts
            if all(present.intersection(map(normalize_column_name, a)) for a in layout.required.values())
        ]

    def is_header(self, cells: list[Any], row_index: int) -> bool:
        """Whether a row is the header. In a list of words, a later "positive" and "negative" are data."""
        layouts = self.find_layouts(cells)
        return self.layouts[0] in layouts if self.is_header_optional and row_index else bool(layouts)

    def detect_kind(self, record: Any) -> RecordKind:
        """Return the accepted kind that `record` has, or else the first accepted kind."""
        kind = None
        if isinstance(record, Mapping):
            kind = next((layout.kind for layout in self.find_layouts(record)), None)
        elif isinstance(record, str) or (is_list(record) and all(map(is_message, record))):
            kind = "prompts"
        elif is_list(record) and len(record) == 2 and is_number(record[1]):
            kind = "labelled texts"
        return kind if kind in self.kinds else self.kinds[0]

    def bind_record(self, record: Any) -> Any:
        """Return a record that has column names as `Fields`, and any other record unchanged."""
        if not isinstance(record, (dict, Mapping)):  # dict first: the check for a Mapping is slow
            if hasattr(record, "_asdict") and (self.named_columns or self.find_layouts(record._fields)):
                return self.bind_record(record._asdict())
            for (name,) in self.named_columns.values():
                raise InputError(f"it has no column {truncate_repr(name)}; got {truncate_repr(record)}")
            return record
        kind, columns = self._bindings.get(names := tuple(record)) or self.bind_columns(names)
        return Fields(kind, {role: record[name] for role, name in columns.items()}, columns)

    def bind_columns(self, names: tuple[Any, ...]) -> ColumnBinding:
        """Return the kind of a record with the columns `names`, and the column of each role."""
        if not (layouts := self.find_layouts(names)):
            raise InputError(self.describe_mismatch(names))
        kind, roles, optional = layouts[0]
        matches = [
            _find_columns(layout.required, names)
            for layout in layouts
            if layout.kind == kind and layout.required.keys() == roles.keys()
        ]
        if len(matches) > 1:
            alternatives = " or ".join("/".join(map(str, match.values())) for match in matches)
            raise InputError(f"it is unclear whether to read {alternatives}; {self.hint}")
        columns = _find_columns(optional, [n for n in names if n not in matches[0].values()]) | matches[0]
        if "prompt" in columns:  # a question column is only a substitute for the prompt
            columns.pop("question", None)
        return self._bindings.setdefault(names, (kind, columns))

    def select_columns(self, origin: str, names: Iterable[Any]) -> list[Any]:
        """Return those of `names` that have a role."""
        try:
            return list(dict.fromkeys(self.bind_columns(tuple(names))[1].values()))
        except InputError as error:
            raise InputError(f"{origin}: {error}") from None

    def describe_mismatch(self, names: Sequence[Any]) -> str:
        """Return the error message for columns that match no layout."""
        hint = self.hint
        has_label = "label" in map(normalize_column_name, names)
        if has_label and self.kinds == ["pairs"] and not self.named_columns:
            hint = "these look like labelled texts, and pairs are needed here"
        return f"expected the columns {self.expected}, but found {format_values(names)}; {hint}"

    def build_empty_error(self, origin: str) -> InputError:
        """Return the error for a source without records."""
        return InputError(f"{origin} holds no {' or '.join(self.kinds)}")


def build_word_pair_schema() -> Schema:
    """Return the schema of word pairs."""
    choices = [{"base": ("base",), "target": ("target",)}, {"base": ("negative",), "target": ("positive",)}]
    return Schema([ColumnLayout("pairs", c, {}) for c in choices], "base/target", is_header_optional=True)


def build_pair_schema(named: ColumnAliases) -> Schema:
    """Return the schema of pairs, in which the `named` columns replace the recognised ones."""
    if ("positive" in named) != ("negative" in named):
        raise InputError("name both the positive and the negative column, or neither")
    for (name,) in (named[side] for side in ("positive", "negative") if side in named):
        if normalize_column_name(name) in ("label", "labels", "class", "sentiment"):
            raise InputError(f"the column {truncate_repr(name)} {LABELS_AS_TEXTS}")
    taken = {normalize_column_name(name) for (name,) in named.values()}
    available = [sides for sides in _SIDE_COLUMNS if taken.isdisjoint(map(normalize_column_name, sides))]
    recognised = [{"positive": (p,), "negative": (n,), **named} for p, n in available]
    choices: Sequence[ColumnAliases] = [named] if "positive" in named else recognised
    layouts = [ColumnLayout("pairs", required, {**PROMPT_COLUMNS, **_GROUP_COLUMN}) for required in choices]
    return Schema(layouts, " or ".join(map(_format_columns, choices[:2])), _PAIR_HINT, named)


def build_labelled_schema(named: ColumnAliases) -> Schema:
    """Return the schema of labelled texts: a prompt and its answer, or the column named as `text` alone."""
    choices: Sequence[ColumnAliases] = _TEXT_COLUMNS[:1] if "prompt" in named else _TEXT_COLUMNS
    optional = {**PROMPT_COLUMNS, "answer": _ANSWER_COLUMNS, **_GROUP_COLUMN}
    if "text" in named:
        choices, optional = [{}], dict(_GROUP_COLUMN)
    choices = [{"label": _LABEL_COLUMNS, **choice, **named} for choice in choices]
    layouts = [ColumnLayout("labelled texts", required, optional) for required in choices]
    expected = _format_columns({"text": ("text",), "label": ("label",), **named})
    hint = "add that header, or give --text-column and --label-column (text=, label=)"
    return Schema(layouts, expected, hint, named)


def build_pair_or_labelled_schema(named: ColumnAliases, has_positive_label: bool) -> Schema:
    """Return the schema of pairs and labelled texts, or of the one that the arguments imply."""
    implies_labels = has_positive_label or "text" in named or "label" in named
    if "positive" in named or "negative" in named:
        if implies_labels:
            raise InputError("name the columns of pairs, or those of labelled texts, but not both")
        return build_pair_schema(named)
    labelled = build_labelled_schema(named)
    if implies_labels:
        return labelled
    pairs = build_pair_schema(named)
    hint = f"{pairs.hint}, or for labelled texts --text-column and --label-column"
    return Schema(
        pairs.add_layouts(labelled).layouts, f"{pairs.expected} or {labelled.expected}", hint, named
    )


def build_prompt_schema(column: str | None) -> Schema:
    """Return the schema of prompts. A named `column` is read alone, unless it is in `PROMPT_COLUMNS`."""
    named = collect_named_columns(prompt=column)
    optional = PROMPT_COLUMNS if not column or _find_columns(PROMPT_COLUMNS, [column]) else {}
    layouts = [ColumnLayout("prompts", choice, optional) for choice in ([named] if column else _TEXT_COLUMNS)]
    hint = "name the column with --prompt-column (column=)"
    return Schema(layouts, column or "prompt or text", hint, named)


def collect_named_columns(**names: str | None) -> dict[str, tuple[str]]:
    """Return the column that the caller named for each role, omitting None."""
    named = {role: (name,) for role, name in names.items() if name is not None}
    if len({normalize_column_name(name) for (name,) in named.values()}) < len(named):
        raise InputError(f"one column cannot have two roles: {'/'.join(named)} is {_format_columns(named)}")
    return named


@lru_cache(maxsize=256, typed=True)
def normalize_column_name(name: object) -> str:
    """Return a column name without case, quotes, whitespace, underscores or hyphens."""
    return re.sub(r"[\s_-]+", "", str(name)).strip('"').casefold()


def _format_columns(columns: ColumnAliases) -> str:
    return "/".join(str(aliases[0]) for aliases in columns.values())


def _find_columns(roles: ColumnAliases, names: Sequence[Any]) -> dict[str, Any]:
    """Return the name among `names` for each of `roles` that is present."""
    columns = {}
    for role, aliases in roles.items():
        for alias in aliases:
            matches = [name for name in names if normalize_column_name(name) == normalize_column_name(alias)]
            if len(matches) > 1:
                raise InputError(f"{len(matches)} columns are named {truncate_repr(alias)}; keep only one")
            if matches:
                columns[role] = matches[0]
                break
    return columns
