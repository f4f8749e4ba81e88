"""Readers of users' texts, as a pipeline in which each stage consumes the previous one's output.

1. Container (`containers`, `headers`): a file or a table in memory, to rows of cells.
2. Records (`records`): rows, to numbered records keyed by the file's own column names.
3. Schema (`schema`): a record, to fields keyed by role, such as "positive" or "label".
4. Values (`pairs`, `labelled`, `prompts`, with `conversations` and `labels`): fields, to validated texts.

The first two stages consult the schema only to locate the header and to skip unused columns.
"""
