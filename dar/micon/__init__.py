"""MICON-Bench: its files, the judge, scoring, comparison and the report. Nothing here imports torch."""
