"""The command: arguments and rendering only."""
