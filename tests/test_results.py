from pathlib import Path

from pyrep.report import write_report

ROOT = Path(__file__).parents[1]


def test_the_docs_tables_are_the_stored_runs(tmp_path):
    write_report([ROOT / "results"], tmp_path)
    page = (ROOT / "docs/results.md").read_text(encoding="utf-8")
    assert page[page.index("## ") :] == (tmp_path / "report.md").read_text(encoding="utf-8")
