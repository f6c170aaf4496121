"""An mdBook preprocessor: makes links that were written for the repository work in the book."""

import json
import re
import sys
from pathlib import Path
from typing import Any

DOCS = Path(__file__).resolve().parents[2] / "docs"
# Code comes first so that what looks like a link inside it is left alone.
CODE_OR_LINK = re.compile(r"^```.*?^```|\[([^\]\[]*)\]\(([^)\s]+)\)|`[^`\n]*`", re.M | re.S)


def relink(page: str, text: str) -> str:
    # The introduction is the README, whose links start at the root.
    base = DOCS.parent if page == "introduction.md" else DOCS

    def replace(match: re.Match[str]) -> str:
        label, link = match.groups()
        if not link or ":" in link or link.startswith(("#", "api/")):
            return match[0]
        file, mark, anchor = link.partition("#")
        target = (base / file).resolve()
        if not target.exists():
            sys.exit(f"docs/{page} links to {link}, which does not exist")
        if target.is_file() and target.is_relative_to(DOCS):
            return f"[{label}]({target.relative_to(DOCS)}{mark}{anchor})"
        # The book holds no other file of the repository.
        return label

    if "{{#include" in text:
        sys.exit(f"docs/{page} includes a file that does not exist")
    if re.search(r"^```\S+\s*^```$", text, re.M):
        sys.exit(f"docs/{page} has an empty example: it includes an anchor that does not exist")
    return CODE_OR_LINK.sub(replace, text)


def visit(items: list[Any]) -> None:
    for item in items:
        if isinstance(item, dict) and (chapter := item.get("Chapter")):
            chapter["content"] = relink(chapter["path"], chapter["content"])
            visit(chapter["sub_items"])


# With arguments, mdBook is asking whether a renderer is supported, and they all are.
if __name__ == "__main__" and len(sys.argv) == 1:
    _, book = json.load(sys.stdin)
    visit(book["items"])
    json.dump(book, sys.stdout)
