"""Try a wheel that was installed beside colab.txt's packages, from outside the checkout.

python .ci/try_install.py ENVIRONMENT
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from explorer.bench import driver

# As in Colab, a widget's message gets through only while its thread handles one from the browser.
ONLY_REPLIES = """
import threading
from ipykernel.comm import Comm

handling, handle, send = threading.local(), Comm.handle_msg, Comm.send

def handle_and_note(*arguments):
    handling.now = True
    try:
        handle(*arguments)
    finally:
        handling.now = False

def send_if_reply(comm, data=None, *rest, **more):
    if getattr(handling, "now", False) or data.get("method") != "custom":
        send(comm, data, *rest, **more)

Comm.handle_msg, Comm.send = handle_and_note, send_if_reply
"""
# Colab's kernel has loaded these before the install cell runs, and requests loads chardet.
WITH_WHAT_IS_LOADED = """
import anywidget, psutil, requests
import gzip, pandas
import explorer as ex

text = "“Déjà vu,” said the café’s owner. " * 9
open("old.txt.gz", "wb").write(gzip.compress(text.encode("cp1252")))
assert ex.read_text("old.txt.gz") == text
pandas.DataFrame({"text": [text]}).to_parquet("rows.parquet")
model = ex.load("HuggingFaceTB/SmolLM2-135M")
sink = ex.Sink(1, 9)
for result in (
    ex.compare(model, "rows.parquet", [ex.Dense(), sink], max_tokens=32),
    ex.choose(model, text, 1, policies=[sink], max_tokens=32),
    ex.sweep(model, text, [1], [9], max_tokens=32),
    ex.eviction_cost(model, text, sink, max_tokens=32),
    ex.sink_profile(model, text, sink),
):
    result.figure()  # plotly refuses any setting that only later versions know
del model
"""
RUN_ALL = """(code) => {
    Jupyter.notebook.insert_cell_at_index("code", 0).set_text(code);
    Jupyter.notebook.execute_all_cells();
}"""

programs = Path(sys.argv[1], "bin").resolve()
installed = subprocess.check_output([programs / "pip", "freeze"], text=True).split()
pinned = Path(__file__).with_name("colab.txt").read_text().splitlines()[1:]
assert set(pinned) <= set(installed), f"moved: {set(pinned) - set(installed)}"

with tempfile.TemporaryDirectory() as folder, driver.chromium() as browser:
    shutil.copy(Path(__file__).parents[1] / "notebooks" / "colab.ipynb", folder)
    serve = [programs / "jupyter-notebook", "--no-browser", "--allow-root", "--ip=127.0.0.1", "-y"]
    homes = dict.fromkeys(("JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR"), folder)
    options = {"cwd": folder, "env": os.environ | homes, "stderr": subprocess.STDOUT}
    with driver.serving(serve, **options) as (url, server):
        page = browser.new_page()
        page.goto(url.replace("/?", "/notebooks/colab.ipynb?"))
        page.wait_for_function("window.Jupyter?.notebook?.kernel?.info_reply.status === 'ok'")
        page.evaluate(RUN_ALL, ONLY_REPLIES + WITH_WHAT_IS_LOADED)
        page.locator(".sx-page").scroll_into_view_if_needed(timeout=120_000)
        driver.until(page, "s.step?.index === 199 && s.plotly")
        driver.set_slider(page, "Sinks", 0)
        driver.settled(page, "s.run.sinks === 0")
        driver.press(page, "Play")
        driver.until(page, "s.step.index > 210")
        with page.expect_download():
            driver.press(page, "Download CSV")
        server.terminate()  # it does not hear Ctrl-C in a background job
        server.wait(60)

    subprocess.check_call([programs / "pip", "install", "--upgrade", "ipywidgets"])
    serve = [programs / "sink-explorer", "--no-browser", "--port", "0"]
    with driver.serving(serve, cwd=folder) as (url, _):
        page = browser.new_page()
        page.goto(url)
        driver.until(page, "s.step?.index === 199 && s.plotly")
        tile = page.locator(".sx-tile-perplexity").first
        print("Installed, and showing:", tile.inner_text().split("\n"))
