"""MkDocs hooks that let the same Markdown work in the repository and in the site.

The pages at the repository's root join the site. A link to any other file outside docs/ leads to
a page that shows the file. `<!-- help: COMMAND -->` becomes the help of `tilemul COMMAND`.
"""

import contextlib
import io
import os
import posixpath
import re
import runpy
import sys
from functools import partial
from pathlib import Path
from unittest import mock

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
ROOT_PAGES = {
    ROOT / "README.md": "index.md",
    ROOT / "CONTRIBUTING.md": "contributing.md",
    ROOT / "CHANGELOG.md": "changelog.md",
}
# Code is matched too, so that what looks like a link in it is passed over.
CODE_OR_LINK = re.compile(r"(`+).*?\1|\]\((?!\w+:)(?P<target>[^)#]+)", re.S)


def _address(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    return ROOT_PAGES.get(path, f"source/{path.relative_to(ROOT).as_posix().lstrip('.')}.md")


def _markdown(path: Path) -> str:
    if path.suffix == ".md":
        return path.read_text(encoding="utf-8")
    if path.is_dir():
        names = sorted(x.name for x in path.glob("[!._]*") if x.is_file())
        body = "\n".join(f"- [{name}]({path.name}/{name})" for name in names)
    else:
        body = f"````{path.suffix[1:]}\n{path.read_text(encoding='utf-8')}````"
    return f"---\nsearch: {{exclude: true}}\n---\n# {path.relative_to(ROOT).as_posix()}\n\n{body}"


def _help(match: re.Match[str]) -> str:
    stand_ins = dict.fromkeys(["tilemul", "tilemul._cli._arguments"], mock.Mock(__version__=""))
    with (
        mock.patch.dict(sys.modules, stand_ins),  # tilemul need not be built
        mock.patch.dict(os.environ, COLUMNS="88", NO_COLOR="1"),
        contextlib.redirect_stdout(io.StringIO()) as text,
        contextlib.suppress(SystemExit),
    ):
        runpy.run_path(str(ROOT / "src/tilemul/_cli/__init__.py"))["main"]([match[1], "--help"])
    if not text.getvalue():
        raise ValueError(f"tilemul has no command {match[1]!r}")
    return f"```text\n{text.getvalue()}```"


def on_files(files: Files, config: MkDocsConfig) -> None:
    pages = [*ROOT_PAGES, *DOCS.rglob("*.md")]

    def relink(page: Path, match: re.Match[str]) -> str:
        if not match["target"]:
            return match[0]
        target = (page.parent / match["target"]).resolve()
        if not target.is_relative_to(DOCS) and target.exists() and target not in pages:
            pages.append(target)
        return "](" + posixpath.relpath(_address(target), posixpath.dirname(_address(page)))

    for page in pages:  # it grows as links are found
        text = CODE_OR_LINK.sub(partial(relink, page), _markdown(page))
        text = re.sub(r"^<!-- help: (\w+) -->$", _help, text, flags=re.M)
        if file := files.get_file_from_path(_address(page)):
            file.content_string = text
        else:
            files.append(File.generated(config, _address(page), content=text))
