"""MkDocs hooks that let pages link to files outside docs/, as they can in the repository.

Those files are copied into the site under repository/, and so is the README. MkDocs then checks
every link, including those of the README and the changelog.
"""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

CHECKOUT = Path(__file__).resolve().parents[2]
DOCS = CHECKOUT / "docs"
# The path of a relative link, without its anchor.
LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")


def site_path(path: Path) -> str:
    if DOCS in path.parents:
        return os.path.relpath(path, DOCS)
    return f"repository/{os.path.relpath(path, CHECKOUT)}"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    linked = {CHECKOUT / "README.md"}
    for page in (*CHECKOUT.glob("*.md"), *DOCS.rglob("*.md")):
        linked |= {(page.parent / link).resolve() for link in LINK.findall(page.read_text())}
    for path in sorted(linked):
        if DOCS not in path.parents and path.is_file():
            files.append(
                File.generated(
                    config,
                    site_path(path),
                    abs_src_path=str(path),
                    inclusion=InclusionLevel.NOT_IN_NAV,
                )
            )
    return files


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    source = Path(str(page.file.abs_src_path)).resolve()

    def relocate(link: re.Match[str]) -> str:
        target = site_path((source.parent / link[0]).resolve())
        return os.path.relpath(target, os.path.dirname(site_path(source)) or ".")

    return LINK.sub(relocate, markdown)
