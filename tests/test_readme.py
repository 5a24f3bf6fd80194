import difflib
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
LOOP = ROOT / "examples/plain_loop"


@pytest.mark.parametrize("command", ["before.py", "-m megatrain launch config.yml"])
def test_the_plain_loop_learns_before_and_after(command):
    line = [sys.executable, *command.split()]
    losses = list(map(float, subprocess.check_output(line, cwd=LOOP, timeout=120).split()))
    assert len(losses) == 32 and losses[-1] < losses[0] / 2


def test_the_readme_shows_that_change_and_its_config():
    readme = (ROOT / "README.md").read_text()
    before, after = ((LOOP / name).read_text().splitlines() for name in ("before.py", "after.py"))
    shown = re.search("```diff\n(.*?)```", readme, re.S)[1].splitlines()
    changes = [line[0] + line[2:] for line in difflib.ndiff(before, after) if line[0] in "+-"]
    assert sorted(line for line in shown if line[:1] in ("+", "-")) == sorted(changes)
    assert (LOOP / "config.yml").read_text() in readme


def test_links_between_the_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                anchors = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
                assert anchor in anchors, f"{page.name} links to {path}#{anchor}"
