"""Records in; figures, tables, Markdown and HTML out. Nothing here imports torch."""
