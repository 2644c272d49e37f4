"""Lays out results as text, JSON, CSV, Markdown and self-contained HTML."""
