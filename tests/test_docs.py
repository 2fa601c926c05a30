import re
from pathlib import Path

import pandas as pd
import pytest

from robust_cusp.config.options import OPTIONS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "reports" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.usefixtures("unrendered_figures", "short_random_search", "short_adaptive")
def test_the_python_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.DOTALL):
        exec(example, namespace)
    assert (tmp_path / "accuracy.png").exists() and (tmp_path / "my-review" / "report.html").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_options_exist(page):
    text = page.read_text()
    assert [link for link in re.findall(r"\]\((?!http)([^)# ]+)", text) if not (page.parent / link).exists()] == []
    commands = " ".join(
        re.findall(r"robust[-_]cusp (?:attack|review|train|experiment|harden|compare)[^`\n]*", text.replace("\\\n", ""))
    )
    assert {name.replace("-", "_") for name in re.findall(r" --([a-z-]+)", commands)} <= OPTIONS.keys()


def test_the_claims_figures_are_those_of_the_published_tables():
    text = (ROOT / "docs" / "claims.md").read_text()
    figures = re.findall(r'\[([^]]+)\]\((\S+\.csv) "(.+?) where (.+?)"\)', text)
    for shown, path, column, rows in figures:
        (value,) = pd.read_csv(ROOT / "docs" / path).query(rows).eval(column)
        half_a_digit = 0.5 / 10 ** len(shown.partition(".")[2]) + 1e-9  # an exact tie may round either way
        assert abs(float(shown.replace("\N{MINUS SIGN}", "-")) - value) <= half_a_digit, (path, rows)
    ours = [line.split(" | ")[3] for line in text.split("\n\n")[1].splitlines()[2:]]
    assert ours and all(".csv" in cell for cell in ours)


def test_only_runs_that_the_docs_cite_are_published():
    cited = " ".join(page.read_text() for page in PAGES)
    assert [run.name for run in (ROOT / "reports" / "published").iterdir() if f"/{run.name}/" not in cited] == []
