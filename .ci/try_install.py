"""Install the package as a stranger would, and see the dashboard reach its first result.

python .ci/try_install.py WHEEL_OR_GIT_URL
"""

import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from explorer.bench import driver

CONSTRAINTS = Path(__file__).resolve().parents[1] / "constraints.txt"

with tempfile.TemporaryDirectory() as folder:
    venv.create(folder)
    python, command = Path(folder, "bin", "python"), Path(folder, "bin", "sink-explorer")
    install = ["install", "--no-compile", "--constraint", CONSTRAINTS, sys.argv[1]]
    subprocess.run([sys.executable, "-m", "pip", "--python", python, *install], check=True)
    serve = [str(command), "--no-browser", "--port", "0"]
    with driver.serving(serve, cwd=folder) as (url, _), driver.chromium() as browser:
        page = browser.new_page()
        page.goto(url)
        driver.settled(page, "s.step.index === 199 && s.plotly")
        print(
            "Installed, and showing:", page.locator(".sx-tile-perplexity").inner_text().split("\n")
        )
