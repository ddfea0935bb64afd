"""Runs the README's commands as they are written, on the real T5-Small."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
README = (ROOT / "README.md").read_text()


def blocks(language):
    return re.findall(f"```{language}\n(.*?)```", README, re.DOTALL)


def assert_prints_its_comments(code, printed):
    expected = re.findall(r"(?m)^# ?(.*)", code)
    assert expected and printed.splitlines()[-len(expected) :] == expected


@pytest.mark.real_weights
@pytest.mark.in_ci
def test_the_commands_of_each_walk_print_what_it_says(tmp_path):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = environment["AIP_HTTP_PORT"] = str(unused.getsockname()[1])

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    # The first block is `make demo` and `make test`. The demo's recipe is run here, less its set-up.
    make, *scripts = blocks("sh")
    assert [line.split()[:2] for line in make.splitlines()] == [["make", "demo"], ["make", "test"]]
    demo = run(
        "make", "-sf", ROOT / "Makefile", f"VENV={sys.prefix}", "-o", f"{sys.prefix}/.installed", "demo"
    )
    assert demo.stdout == "exports/t5/1\nDas Haus ist wunderbar.\n"
    assert not re.search("WARNING|Warning|LOG|tensorflow/", demo.stderr)
    assert len(scripts) == 3
    for script in scripts:
        commands = "trap 'jobs -p | xargs -r kill' EXIT\n" + script.replace(":8501", f":{port}")
        assert_prints_its_comments(script, run("bash", "-euo", "pipefail", "-c", commands).stdout)
    for code in blocks("python"):
        assert_prints_its_comments(code, run(sys.executable, "-c", code).stdout)


def test_the_changelog_starts_with_this_version():
    (version,) = re.findall(r'(?m)^    version="(.*)",', (ROOT / "setup.py").read_text())
    assert re.search("(?m)^## (.*)", (ROOT / "CHANGELOG.md").read_text())[1] == version


def test_every_link_in_the_manual_leads_somewhere():
    for page in (*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")):
        prose = re.sub(r"(?s)```.*?```", "", page.read_text())
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings], (
                    page.name
                )
