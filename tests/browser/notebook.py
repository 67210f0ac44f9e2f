"""One notebook in real JupyterLab. Tests share it, since a kernel takes so long to start."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import nbformat

from explorer.bench import driver

ROOT = Path(__file__).parents[2]
IMPORTS = "import explorer as ex\nfrom tests import own, tiny\n"
_WIDGET = "jupyterapp.shell.currentWidget"


@contextmanager
def serving_lab(folder, cwd=None, options=()):
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(nbformat.v4.new_notebook(metadata={"kernelspec": kernel}), folder / "try.ipynb")
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "-y"),
        *("--ip=127.0.0.1", f"--port={20000 + os.getpid() % 10000}", "--log-level=CRITICAL"),
        *("--LabApp.expose_app_in_browser=True", "--LabApp.extension_manager=readonly"),
        "--LabApp.news_url=",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        *options,
    ]
    homes = dict.fromkeys(("JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR"), str(folder / ".home"))
    quiet = folder / ".home/lab/user-settings/@jupyterlab/apputils-extension"
    quiet.mkdir(parents=True)
    (quiet / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    env = os.environ | homes | {"PYTHONPATH": str(ROOT)}
    with driver.serving(command, cwd=cwd or folder, env=env, stderr=subprocess.STDOUT) as (url, _):
        yield url.replace("/lab?", "/lab/tree/try.ipynb?")


class Notebook:
    def __init__(self, page, url):
        self.page = page
        page.goto(url)
        self.wait_for_kernel()
        page.evaluate("jupyterapp.shell.collapseLeft()")

    def wait_for_kernel(self):
        self.page.wait_for_function(
            f"window.{_WIDGET.replace('.', '?.')}?.sessionContext?.kernelDisplayStatus === 'idle'",
            timeout=90_000,
        )

    def command(self, name):
        self.page.evaluate("async (name) => void (await jupyterapp.commands.execute(name))", name)

    def write(self, *sources):
        script = f"""(sources) => {{
            const cells = {_WIDGET}.content.model.sharedModel;
            cells.deleteCellRange(0, cells.cells.length);
            const metadata = {{ trusted: true }};
            const cell = (source) => ({{ cell_type: "code", source, metadata }});
            cells.insertCells(0, sources.map(cell));
        }}"""
        self.page.evaluate(script, sources)

    def run(self, number, source=None):
        script = f"""([number, source]) => {{
            const notebook = {_WIDGET}.content;
            notebook.activeCellIndex = number;
            if (source) notebook.activeCell.model.sharedModel.setSource(source);
        }}"""
        self.page.evaluate(script, [number, source])
        self.command("notebook:run-cell")

    def ask(self, expression):
        script = f"""async (value) => {{
            const request = {{ code: "", silent: true, user_expressions: {{ value }} }};
            const {{ kernel }} = {_WIDGET}.sessionContext.session;
            const reply = await kernel.requestExecute(request).done;
            return reply.content.user_expressions.value;
        }}"""
        answer = self.page.evaluate(script, expression)
        assert answer["status"] == "ok", answer
        return answer["data"]["text/plain"]

    def execute(self, code, check=True):
        """Run code as a cell would, but leave the notebook as it is. Return any error's name."""
        script = f"""async (code) => {{
            const {{ kernel }} = {_WIDGET}.sessionContext.session;
            return (await kernel.requestExecute({{ code }}, true).done).content;
        }}"""
        answer = self.page.evaluate(script, code)
        assert not check or answer["status"] == "ok", answer
        return answer.get("ename")

    def look(self, condition="true"):
        self.page.locator(".sx-page").evaluate("(page) => page.scrollIntoView({ block: 'end' })")
        driver.settled(self.page, f"s.plotly && ({condition})")
        return self.page

    def show(self, arguments="", model="tiny.speaker()", before=""):
        """The page, with a new Explorer on it, which the kernel knows as `explorer`."""
        self.write(f"{IMPORTS}{before}\nexplorer = ex.Explorer({model}, {arguments})\nexplorer")
        self.run(0)
        return self.look()
