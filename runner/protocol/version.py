"""The version of every file that a run stores. docs/architecture.md says when to raise it."""

FORMAT = 1
