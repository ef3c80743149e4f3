"""One HTML page that opens offline: the scores, a chart, and a gallery of every case."""

from dar.report.page import write_report

__all__ = ["write_report"]
