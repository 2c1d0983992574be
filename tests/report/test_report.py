import csv
import json
import shutil
from html.parser import HTMLParser

import pytest

from pyrep.agents import care, cswm, mpr
from pyrep.agents.mpr.scores import metrics_of, published_scores
from pyrep.cli import main
from pyrep.errors import InputError
from pyrep.report import write_report
from tests.care.toy import echo_tasks
from tests.learners import SMALL_CARE

NAME, DESCRIPTION = "=1+1 <b>$x_{$|", '</td><script>alert("é")</script>'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)


def rows_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root, (first, second) = tmp_path_factory.mktemp("runs"), echo_tasks()
    tasks, brief = [first._replace(name=NAME, description=DESCRIPTION), second], {"steps": 8, "warmup": 2}
    for seed in (1, 2):
        care.train(care.configure(context="table", seed=seed, out=root / f"care/{seed}", **brief, **SMALL_CARE), tasks)
    cswm.train(cswm.configure(env="shapes", preset="quick", episodes=2, eval_episodes=9, steps=3, out=root / "cswm"))
    sizes = {"steps": 40, "warmup": 36, "eval_episodes": 1, "max_episode_steps": 20, "hidden": 8, "batch_size": 2}
    mpr.train(mpr.configure(env="pong", out=root / "mpr", **sizes))
    return root


def atari_copy(runs, folder, game, seed, score, **protocol):
    """The real run's files, with another game and score."""
    shutil.copytree(runs / "mpr", folder, ignore=shutil.ignore_patterns("checkpoints"))
    config, results = (json.loads((folder / name).read_text()) for name in ("config.json", "results.json"))
    config["settings"] |= {"env": game, "seed": seed}
    results |= {"metrics": metrics_of([score], game), "protocol": results["protocol"] | {"env": game} | protocol}
    for name, record in (("config.json", config), ("results.json", results)):
        (folder / name).write_text(json.dumps(record))


def test_all_three_methods_in_one_page_that_needs_nothing_else(runs, tmp_path):
    main(["report", str(runs), "--out", str(tmp_path)])
    page = Page(tmp_path / "report.html")
    assert all(link.startswith(("data:image/", "#")) for link in page.links)
    wanted = {"Mean success, against steps", "attention", "similarity", "slots", "Losses, against steps", "0.999"}
    assert wanted | {"Spread of the latent states, against steps", "Published: SPR"} <= {*page.texts}
    scores = {row["metric"]: row for row in rows_of(tmp_path / "scores.csv")}
    low, high = sorted(float(row["return"]) for row in rows_of(tmp_path / "runs.csv") if row["method"] == "care")
    actual = [float(scores["return"][key]) for key in ("mean", "standard_error", "seeds")]
    assert actual == pytest.approx([(low + high) / 2, (high - low) / 2, 2])


def test_users_text_stays_text(runs, tmp_path):
    (tmp_path / "@run").symlink_to(runs / "care/1")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        html, markdown, _, table = write_report(["@run"], tmp_path)
    page = Page(html)
    assert {NAME, DESCRIPTION} <= {*page.texts}
    assert not page.tags & {"script", "b"}
    assert r"=1+1 \<b\>\$x\_{\$\|" in markdown.read_text()
    assert rows_of(table)[0]["run"] == "'@run"


def test_protocols_are_never_pooled_and_repeats_and_unfinished_runs_are_left_out(runs, tmp_path, capsys):
    for name, seed, score in (("a", 1, 1), ("b", 2, 3), ("copy", 2, 3), ("stopped", 3, 0), ("torn", 4, 0)):
        atari_copy(runs, tmp_path / "runs" / name, "pong", seed, score)
    atari_copy(runs, tmp_path / "runs/shorter", "pong", 5, 20, steps=7)
    (tmp_path / "runs/stopped/results.json").unlink()
    (tmp_path / "runs/torn/results.json").write_text("{")
    files = write_report([tmp_path / "runs", tmp_path / "runs/a"], tmp_path)
    assert [(r["mean"], r["seeds"]) for r in rows_of(files[2]) if r["metric"] == "score"] == [
        ("2.0", "2"),
        ("20.0", "1"),
    ]
    for said in (capsys.readouterr().err, files[0].read_text()):
        assert all(why in said for why in ("It repeats", "It has not finished", "cannot open the run"))


def test_published_scores_give_the_published_aggregates(runs, tmp_path):
    for game, scores in published_scores().items():
        for seed in (1, 2):
            atari_copy(runs, tmp_path / f"runs/{game}{seed}", game, seed, scores["spr"])
    lines = write_report([tmp_path / "runs"], tmp_path)[1].read_text().splitlines()
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("|")]
    # The paper has 0.704, from scores that were not yet rounded.
    assert cells[2][1:4] == ["2", "0.703 [0.703, 0.703]", "0.415 [0.415, 0.415]"]
    assert ["Published: SPR, 100 runs", "", "0.616", "0.396", "0.337"] in cells


def test_only_an_earlier_report_is_replaced(runs, tmp_path):
    assert write_report([runs / "mpr"], tmp_path / "a") == write_report([runs / "mpr"], tmp_path / "a")
    (tmp_path / "scores.csv").write_text("mine")
    with pytest.raises(InputError, match="not from an earlier report"):
        write_report([runs / "mpr"], tmp_path)
    with pytest.raises(InputError, match="there is no run in"):
        write_report([tmp_path], tmp_path / "b")
