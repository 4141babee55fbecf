import re

import pytest

from vissl_tb.cli import main
from vissl_tb.cluster.schedulers import SCHEDULERS
from vissl_tb.config.schema import KEYS

from support.commands import command
from support.pages import PAGES, run_page
from support.processes import ROOT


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
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()


def test_every_key_and_scheduler_is_documented():
    keys, schedulers = ((ROOT / "docs" / name).read_text() for name in ("configuration.md", "schedulers.md"))
    assert [path for path in KEYS if f"{path[-1]}`" not in keys] == []
    assert [row.name for row in SCHEDULERS if f"| `{row.name}`" not in schedulers] == []


@pytest.mark.parametrize("name", main.list_commands(None))
def test_every_commands_help_has_an_example(name):
    assert re.search(rf"Examples?:\n +(srun .*)?vissl-tb {name}\b", command(name, "--help"))
