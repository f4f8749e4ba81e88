"""Presentation of results: tables, progress bars and figures."""
