import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def test_the_readmes_script_learns_with_the_readmes_config(tmp_path):
    readme = (ROOT / "README.md").read_text()
    for language, name in [("python", "train.py"), ("yaml", "config.yml")]:
        (tmp_path / name).write_text(re.search(f"```{language}\n(.*?)```", readme, re.S)[1])
    command = [sys.executable, "-m", "megatrain", "launch", "config.yml"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=120)
    losses = [float(line.split()[-1]) for line in output.splitlines()]
    assert len(losses) == 32 and losses[-1] < losses[0] / 2


def test_links_between_the_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                anchors = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
                assert anchor in anchors, f"{page.name} links to {path}#{anchor}"
