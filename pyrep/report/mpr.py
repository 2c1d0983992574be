"""A report's section on MPR."""

from collections.abc import Mapping, Sequence

from pyrep.agents.mpr.scores import human_normalised, published_scores
from pyrep.report import figures
from pyrep.report.content import Cell, Picture, Table
from pyrep.report.runs import Experiment, Group
from pyrep.report.statistics import Interval, aggregates
from pyrep.report.tables import SEEDS_NOTE

_OFFICIAL = {"steps": 100_000, "eval_epsilon": 0.001, "max_episode_steps": 27_000, "frame_size": 84, "stack": 4}
_PUBLISHED = {"mpr_v1": "MPR", "spr": "SPR", "spr_100runs": "SPR, 100 runs", "rainbow_noaug": "Rainbow"}
_SOURCE = (
    "Published, all at 100,000 steps: MPR (5 seeds), SPR and Rainbow (10 seeds) are from the notebooks in Schwarzer et "
    "al.'s repository, mila-iqia/spr. SPR with 100 runs is Agarwal et al.'s (2021), as Alonso et al. (2024) quote it."
)
_AGGREGATES_NOTE = "Brackets are 95% stratified bootstrap intervals, which need two seeds in every game."


def describe(group: Group) -> tuple[str, list[Table], list[Picture]]:
    by_game: dict[str, dict[str, Experiment]] = {}
    for experiment in group.experiments:
        by_game.setdefault(experiment.env, {})[experiment.label] = experiment
    labels, is_atari = [*dict.fromkeys(e.label for e in group.experiments)], group.protocol["name"] == "atari100k"
    tables: list[Table] = []
    pictures: list[Picture] = []
    # Experiments are ranked together only if they played the same games.
    alike: dict[tuple[str, ...], list[str]] = {}
    for label in labels:
        games = tuple(g for g, row in by_game.items() if label in row and row[label].values("human_normalised"))
        alike.setdefault(games, []).append(label)
    for games, members in alike.items():
        if games:
            table, picture = _aggregates({label: [by_game[g][label] for g in games] for label in members}, games)
            tables.append(table)
            pictures.append(picture)
    tables.append(_games_table(by_game, labels, is_atari))
    for metric, title in (("training_score", "Score in training"), ("latent_spread", "Spread of the latent states")):
        pictures += figures.curves(title, {game: (metric, [*row.values()]) for game, row in by_game.items()})
    is_official = all(group.protocol[key] == value for key, value in _OFFICIAL.items())
    where = "Gymnasium" if not is_atari else "Atari 100k" if is_official else "Atari, not under the 100k protocol"
    return f"MPR on {where}", tables, pictures


def _aggregates(experiments: Mapping[str, Sequence[Experiment]], games: Sequence[str]) -> tuple[Table, Picture]:
    ours = {label: aggregates([e.values("human_normalised") for e in row]) for label, row in experiments.items()}
    rows: list[list[Cell]] = []
    for label, row in experiments.items():
        fewest, most = (pick(len(e.runs) for e in row) for pick in (min, max))
        rows.append([label, fewest if fewest == most else f"{fewest} to {most}", *ours[label].values()])
    for column, name in _PUBLISHED.items():
        known = aggregates([[human_normalised(published_scores()[game][column], game)] for game in games])
        # An IQM needs every run's score, so it is known only where it was published.
        whole = column == "spr_100runs" and len(games) == len(published_scores())
        rows.append(
            [f"Published: {name}", None, known["mean"], known["median"], Interval(0.337, None, None) if whole else None]
        )
    title = f"Human-normalised score over {games[0] if len(games) == 1 else f'{len(games)} games'}"
    table = Table(title, ["Experiment", "Seeds", "Mean", "Median", "IQM"], rows, f"{_AGGREGATES_NOTE} {_SOURCE}")
    return table, figures.intervals(title, ours)


def _games_table(by_game: Mapping[str, Mapping[str, Experiment]], labels: Sequence[str], is_atari: bool) -> Table:
    others = {"random": "Random", "human": "Human"} | {key: f"Published: {n}" for key, n in _PUBLISHED.items()}
    others = others if is_atari else {}
    rows: list[list[Cell]] = []
    for game, row in by_game.items():
        seeds = " / ".join(dict.fromkeys(str(len(row[label].runs)) for label in labels if label in row))
        ours = [row[label].mean("score") if label in row else None for label in labels]
        rows.append([game, seeds, *ours, *map(published_scores().get(game, {}).get, others)])
    note = f"{SEEDS_NOTE} {_SOURCE}" if is_atari else SEEDS_NOTE
    return Table("Scores", ["Game", "Seeds", *labels, *others.values()], rows, note, digits=1)
