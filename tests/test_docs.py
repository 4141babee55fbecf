import ast
import re
import sys

import pytest

from vissl_tb.cli import main
from vissl_tb.cluster.schedulers import SCHEDULERS
from vissl_tb.config.schema import KEYS

from support.commands import command
from support.pages import PAGES, blocks_of, run_page
from support.processes import ROOT, cli


@pytest.mark.parametrize(
    "page", [it for it in PAGES if "```python" in it.read_text()], ids=lambda it: it.name
)
@pytest.mark.slow
def test_the_code_runs_with_no_warning(page, tmp_path):
    assert run_page(page, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
    assert page.name == "README.md" or f"({page.relative_to(ROOT)})" in PAGES[0].read_text()


def test_every_key_and_scheduler_is_documented():
    keys, schedulers = ((ROOT / "docs" / name).read_text() for name in ("configuration.md", "schedulers.md"))
    assert [path for path in KEYS if f"`{'.'.join(path)}`" not in keys] == []
    assert [row.name for row in SCHEDULERS if f"| `{row.name}`" not in schedulers] == []


@pytest.mark.parametrize("name", main.list_commands(None))
def test_every_commands_help_has_an_example(name):
    assert re.search(rf"Examples?:\n +(srun .*)?vissl-tb {name}\b", command(name, "--help"))


LOOPS = [
    (page, name, code)
    for page in PAGES
    for _, name, code in blocks_of(page)
    if "for step" in code and ".backward()" in code
]


@pytest.mark.slow
@pytest.mark.parametrize(("page", "name", "code"), LOOPS, ids=[page.name for page, _, _ in LOOPS])
def test_every_training_loop_passes_the_drill(page, name, code, tmp_path):
    for _, other_name, text in blocks_of(page):
        if other_name:
            (tmp_path / other_name).write_text(text)
    job = ["train.yaml"] if "def main(cfg)" in code else ["--", sys.executable, name, "{dir}"]
    assert "resumes exactly: " in cli("drill", "--kills=1", *job, cwd=tmp_path).stdout


def test_the_page_of_warnings_quotes_real_ones():
    trees = [ast.parse(path.read_text()) for path in ROOT.glob("vissl_tb/**/*.py")]
    texts = "\n".join(
        str(it.value) for tree in trees for it in ast.walk(tree) if isinstance(it, ast.Constant)
    )
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs" / "warnings.md").read_text(), re.MULTILINE)
    quotes = [quote.strip() for cell in cells for _, quote in re.findall(r"(``?)(.+?)\1", cell)]
    assert len(quotes) > 50 and [quote for quote in quotes if quote not in texts] == []
