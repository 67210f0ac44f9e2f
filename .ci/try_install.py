"""See an installed dashboard reach its first result, from outside the checkout.

python .ci/try_install.py ENVIRONMENT
"""

import sys
import tempfile
from pathlib import Path

from explorer.bench import driver

serve = [str(Path(sys.argv[1], "bin", "sink-explorer").resolve()), "--no-browser", "--port", "0"]
with (
    tempfile.TemporaryDirectory() as folder,
    driver.serving(serve, cwd=folder) as (url, _),
    driver.chromium() as browser,
):
    page = browser.new_page()
    page.goto(url)
    driver.until(page, "s.step?.index === 199 && s.plotly", seconds=300)
    tile = page.locator(".sx-tile-perplexity").first
    print("Installed, and showing:", tile.inner_text().split("\n"))
