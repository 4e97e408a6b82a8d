"""Every Python block of the manual runs, and its links and its list of names hold."""

import re
import shutil
import subprocess
import sys

import pytest

import engine
from tests import zoo
from tests.cluster import namespace
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def script_of(page):
    return "\n".join(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    )


@pytest.mark.parametrize("page", list(filter(script_of, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    shutil.copy(zoo.tiny_mlp(), tmp_path / "model.onnx")
    script = tmp_path / "page.py"
    script.write_text(source := script_of(page))
    command = namespace.command(script) if "engine.ray" in source else [sys.executable, script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs/api.md").read_text()
    methods = [name for kind in (engine.Session, engine.Stream) for name in dir(kind)]
    public = {name.removesuffix("_async") for name in [*engine.__all__, *methods] if name[0] != "_"}
    assert sorted(name for name in public if not re.search(rf"[`.]{name}\b", reference)) == []
