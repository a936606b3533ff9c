"""Run the Python blocks of the README and the manual: one process a page, warnings as errors."""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FENCE = re.compile(r"( *)(`{3,}|~{3,})\s*([^`]*)")
PYTHON = re.compile(r"(python3?|py)\b", re.IGNORECASE)
PAGES_AT_A_TIME = 2
SECONDS_A_PAGE = 900


def script_of(page: str) -> str:
    """The page with all but its Python blanked, so that a traceback gives the page's own lines."""
    lines, fence, indent, is_python = [], "", "", False
    for line in page.splitlines():
        match, code = FENCE.fullmatch(line.rstrip()), ""
        if match and not fence:
            indent, fence, is_python = match[1], match[2], bool(PYTHON.match(match[3]))
        elif match and match[2].startswith(fence) and not match[3]:
            fence = ""
        elif fence and is_python:
            code = line.removeprefix(indent)
        lines.append(code)
    if fence:
        raise ValueError(f"expected {fence} to close the last code block, got the end of the page")
    return "\n".join(lines) + "\n"


def run(path: Path) -> tuple[bool, str]:
    """Run a page in an empty folder. Return whether it passed, and what to print."""
    try:
        script = script_of(path.read_text(encoding="utf-8"))
    except ValueError as error:
        return False, f"FAILED: {error}"
    if not script.strip():
        return True, "no Python"
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        # It keeps the suffix .md, since a script called flax.py would hide the package.
        Path(folder, path.name).write_text(script, encoding="utf-8")
        try:
            result = subprocess.run(
                [sys.executable, "-W", "error", path.name],
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                timeout=SECONDS_A_PAGE,
            )
        except subprocess.TimeoutExpired:
            return False, f"FAILED: still running after {SECONDS_A_PAGE} s"
    if result.returncode:
        return False, f"FAILED with status {result.returncode}\n{result.stdout}"
    return True, f"ran in {time.monotonic() - start:.0f} s"


def main() -> None:
    """Run the pages named on the command line, or all of them."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, help="default: README.md and all of docs/")
    paths = parser.parse_args().paths or [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if missing := [str(path) for path in paths if not path.is_file()]:
        parser.error(f"expected paths of pages, such as docs/tour.md, got {', '.join(missing)}")
    failed = []
    with ThreadPoolExecutor(PAGES_AT_A_TIME) as pool:
        for path, (passed, report) in zip(paths, pool.map(run, paths), strict=True):
            print(f"{path.name}: {report}", flush=True)
            if not passed:
                failed.append(path.name)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
