"""Builds dist/docs, for `make docs`. The arguments are the version and rustdoc's output."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
DOCS = ROOT / "docs"
OUTPUT = ROOT / "dist/docs"


def run(*command: str | Path, cwd: Path = ROOT) -> str:
    result = subprocess.run(command, cwd=cwd, stdout=subprocess.PIPE, text=True)
    if result.returncode:
        sys.exit(f"{command[0]} failed")
    return result.stdout


def list_pages() -> list[str]:
    pages = re.findall(r"\]\((.+\.md)\)", (DOCS / "SUMMARY.md").read_text())
    present = {str(page.relative_to(DOCS)) for page in DOCS.rglob("*.md")}
    if left_out := present - {*pages, "SUMMARY.md"}:
        sys.exit(f"The manual leaves out {', '.join(sorted(left_out))}: add to docs/SUMMARY.md")
    return pages


def describe_commands(*path: str) -> str:
    """The help of a command and of those under it."""
    text = run(ROOT / "dist/bin/weft", *path, "--help")
    listing = re.search(r"^Commands:\n((?:  .*\n)+)", text, re.M)
    names = re.findall(r"^  (\S+)", listing[1], re.M) if listing else []
    below = [describe_commands(*path, name) for name in names if name != "help"]
    return f"## {' '.join(['weft', *path])}\n\n```text\n{text}```\n\n" + "".join(below)


def build_html(rustdoc: Path) -> None:
    shutil.rmtree(OUTPUT, ignore_errors=True)
    (ROOT / "dist/share/commands.md").write_text(describe_commands())
    run("mdbook", "build", cwd=DOCS)
    shutil.copytree(rustdoc, OUTPUT / "html/api/rust")
    run("doxygen", HERE / "Doxyfile")
    for link in re.findall(r"\]\((api/.+?)\)", (DOCS / "api.md").read_text()):
        if not (OUTPUT / "html" / link).exists():
            sys.exit(f"docs/api.md links to {link}, which was not built")


def build_pdf(pages: list[str], version: str) -> None:
    markdown = OUTPUT / "markdown"
    # Pictures are beside the HTML.
    resources = f"--resource-path={OUTPUT / 'html'}"
    style = [f"--lua-filter={HERE / 'print.lua'}", f"--template={HERE / 'print.typ'}"]
    source = ["--from=gfm", "--file-scope", resources, f"--variable=version:{version}", *pages]
    run("pandoc", *source, *style, "--pdf-engine=typst", "--output=../weft.pdf", cwd=markdown)
    shutil.rmtree(markdown)


if __name__ == "__main__":
    _, version, rustdoc = sys.argv
    os.environ.update(VERSION=version, MDBOOK_LOG="warn")
    pages = list_pages()
    build_html(Path(rustdoc))
    build_pdf(pages, version)
    print(f"Wrote {OUTPUT / 'html/index.html'} and {OUTPUT / 'weft.pdf'}")
