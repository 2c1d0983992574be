"""Tables and figures from run folders."""

from pyrep.report.files import write_report
from pyrep.report.statistics import aggregates

__all__ = ["aggregates", "write_report"]
