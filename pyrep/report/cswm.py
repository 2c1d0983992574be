"""A report's section on C-SWM."""

from pyrep.report import figures
from pyrep.report.content import Picture, Table
from pyrep.report.runs import Group
from pyrep.report.tables import published_table, scores_table

_HORIZONS = {"1 step": 1, "5 steps": 5, "10 steps": 10}
_PAPER_METRICS = {f"Paper's Hits@1, {name}": f"paper_hits1_{n}step" for name, n in _HORIZONS.items()}
_METRICS = _PAPER_METRICS | {
    "Hits@1, 10 steps": "hits1_10step",
    "MRR, 10 steps": "mrr_10step",
    "Doing nothing, 10 steps": "static_hits1_10step",
    "Slot match": "slot_match",
}
_SOURCE = "Kipf, van der Pol and Welling (2020), Table 1, as third parties quote it. Scored by the paper's rule."


def describe(group: Group) -> tuple[str, list[Table], list[Picture]]:
    settings = group.experiments[0].runs[0].folder.settings
    is_papers_world = not any(settings[key] for key in ("data", "eval_data", "size", "objects"))
    published = published_table("cswm", settings["env"], [*_PAPER_METRICS], _SOURCE) if is_papers_world else []
    logged = dict.fromkeys(key for e in group.experiments for row in e.runs[0].log for key in row)
    panels = {key: (key, group.experiments) for key in logged if key not in ("step", "wall_s", "kept_step")}
    tables = [scores_table(group.experiments, _METRICS), *published]
    title = f"C-SWM, evaluated on {group.protocol['source']}"
    return title, tables, figures.curves("Losses", panels, log=True)
