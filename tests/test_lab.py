"""A user's pass through JupyterLab, in a real browser."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from repro.records import load_result
from tests.notebooks import repro
from tests.test_instrument import assert_gone

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH"),
]
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]
LONG = {"timeout": 180_000}


@pytest.fixture
def lab(tmp_path):
    """A page, and the server's process and address."""
    home = tmp_path / "jupyter"
    variables = ("JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "JUPYTERLAB_WORKSPACES_DIR")
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1"]
    command += [
        "--expose-app-in-browser",
        "--LabApp.news_url=",
        "--LabApp.extension_manager=readonly",
    ]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    env = dict.fromkeys(variables, str(home)) | {"JUPYTER_TOKEN": secrets.token_hex()}
    server = subprocess.Popen(command, cwd=tmp_path, env=os.environ | env)
    try:
        while not list(home.glob("jpserver-*-open.html")):
            assert server.poll() is None
            time.sleep(0.2)
        url = json.loads(next(home.glob("jpserver-*.json")).read_text())["url"]
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(
                executable_path=shutil.which("chromium"), args=QUIET
            )
            page = browser.new_page(viewport={"width": 1300, "height": 3200})
            yield page, server, f"{url}lab/tree/{{}}?token={env['JUPYTER_TOKEN']}"
    finally:
        server.terminate()
        server.wait()


def open_notebook(page, address):
    page.goto(address)
    expect(page.get_by_text(re.compile(r"\| Idle"))).to_be_visible(**LONG)


def command(page, name):
    page.evaluate("name => { window.jupyterapp.commands.execute(name) }", name)


def edit(page, old, new):
    editor = page.locator(".jp-Cell .cm-content", has_text=old)
    text = "\n".join(editor.locator(".cm-line").all_text_contents())
    editor.click()
    page.keyboard.press("Control+a")
    page.keyboard.insert_text(text.replace(old, new))


def test_run_edit_and_interrupt(lab, tmp_path):
    page, server, address = lab
    assert repro("new", "mine", cwd=tmp_path)[0] == 0
    open_notebook(page, address.format("mine.ipynb"))

    edit(page, "samples: int | None = None", "samples: int | None = 6")
    edit(page, 'stage("read")', 'stage("edited"), stage("read")')
    command(page, "notebook:run-all-cells")
    expect(page.locator(".jp-OutputArea", has_text="Paste ")).to_be_visible(**LONG)
    expect(page.locator(".jp-OutputArea table", has_text="as reported")).to_be_visible()
    expect(page.locator(".jp-OutputArea img")).to_be_visible()
    [folder] = (tmp_path / "results").iterdir()
    result = load_result(folder)
    assert result.status == "complete"
    assert result.trials[0].loader.stages["edited"].calls == 6

    edit(page, "time.sleep(0.04)", "open('started', 'w').close(); time.sleep(300)")
    command(page, "notebook:run-cell")
    expect(page.locator(".jp-OutputArea progress")).to_be_visible(**LONG)
    while not (tmp_path / "started").exists():
        time.sleep(0.2)
    family = psutil.Process(server.pid).children(recursive=True)
    measured = [one.pid for one in family if "import serve" in " ".join(one.cmdline())]
    command(page, "notebook:interrupt-kernel")
    expect(page.locator(".jp-OutputArea", has_text="KeyboardInterrupt")).to_be_visible(**LONG)
    assert_gone(measured)
    assert load_result(folder) == result
