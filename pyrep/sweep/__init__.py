"""Grids of runs on Ray."""

from pyrep.sweep.plan import Job, Plan, read_plan
from pyrep.sweep.scheduler import Tally, run_sweep

__all__ = ["Job", "Plan", "Tally", "read_plan", "run_sweep"]
