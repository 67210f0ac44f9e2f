"""Record screenshot.png and dashboard.gif from the real dashboard: python assets/record.py"""

import io
from pathlib import Path

from PIL import Image

from explorer.bench import driver

HERE = Path(__file__).parent
frames, durations = [], []


def capture(page, milliseconds):
    driver.settled(page, "s.step.baselines.window && s.step.baselines.dense")
    page.evaluate("document.activeElement.blur()")
    page.wait_for_timeout(500)  # the charts follow a moment later
    frames.append(Image.open(io.BytesIO(page.screenshot())).convert("RGB"))
    durations.append(milliseconds)


with driver.serving(driver.DASHBOARD) as (url, _), driver.chromium() as browser:
    page = browser.new_page(viewport={"width": 1440, "height": 900})
    page.goto(url)
    driver.settled(page)
    capture(page, 0)
    frames.pop().save(HERE / "screenshot.png", optimize=True)
    durations.clear()

    capture(page, 1500)
    for index in range(202, 232, 3):
        page.get_by_label("Timeline").fill(str(index))
        driver.until(page, f"s.step.index === {index}")
        capture(page, 150)
    for sinks in (0, 4):
        durations[-1] = max(durations[-1], 1000)
        driver.set_slider(page, "Sinks", sinks)
        driver.until(page, f"s.run.sinks === {sinks}")
        capture(page, 2600)
    page.locator('.sx-text [data-index="0"]').first.click()
    capture(page, 1800)
    driver.press(page, "Hide from here on")
    driver.settled(page, "s.beside?.run")
    page.get_by_label("Timeline").fill("270")
    driver.until(page, "s.step.index === 270")
    capture(page, 3500)

sheet = Image.new("RGB", (frames[0].width, 3 * frames[0].height))
for row, frame in enumerate((frames[0], frames[-4], frames[-1])):
    sheet.paste(frame, (0, row * frame.height))
palette = sheet.quantize(255, Image.Quantize.MAXCOVERAGE, kmeans=1)
first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
first.save(HERE / "dashboard.gif", save_all=True, append_images=rest, duration=durations, loop=0)
