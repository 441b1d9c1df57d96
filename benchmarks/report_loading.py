"""Measure how long headless Chromium takes to load and render a report.

python -m benchmarks.report_loading report.html
"""

import sys
import time
from pathlib import Path

from benchmarks.browser import open_chromium

if __name__ == "__main__":
    report = Path(sys.argv[1]).resolve()
    with open_chromium(capture_logs=False) as browser:
        start_time = time.perf_counter()
        browser.get(report.as_uri())
        browser.get_screenshot_as_png()
        seconds = time.perf_counter() - start_time
        case_count = len(browser.find_elements("css selector", "article"))
    print(f"{case_count} cases, {report.stat().st_size / 1e6:.0f} MB: open in {seconds:.1f} s")
