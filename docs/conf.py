"""Sphinx settings. Build with `sphinx-build -W docs site`."""

import re
from typing import Any

from sphinx.application import Sphinx

import jaxcells

project = "jaxcells"
release = jaxcells.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
smartquotes = False

html_theme = "furo"
html_title = f"jaxcells {release}"
html_show_copyright = False
html_static_path = ["_static"]
html_css_files = ["beside.css"]

autodoc_default_options = {"members": True, "special-members": "__call__"}
autodoc_member_order = "groupwise"
autodoc_inherit_docstrings = False
autodoc_typehints = "none"
napoleon_use_ivar = True
napoleon_attr_annotations = False
toc_object_entries_show_parents = "hide"

SECTION = re.compile(r"(Args|Attributes|Example|Raises|Returns):")
# Napoleon itself escapes the stars of an argument such as "**context:".
MARKUP = re.compile(r"`([^`]+)`|[|\\]|\*(?!\*?\w+:)|_(?!\w)")


def escaped(match: re.Match[str]) -> str:
    """A code span in reStructuredText, or a character that would otherwise be markup."""
    if match[1] is None:
        return "\\" + match[0]
    before, after = match.string[: match.start()][-1:], match.string[match.end() :][:1]
    left, right = "" if before in " \n(" else "\\ ", "" if after in " \n),.:;" else "\\ "
    return f"{left}``{match[1]}``{right}"


def to_rst(app: Sphinx, what: str, name: str, obj: Any, options: Any, lines: list[str]) -> None:
    """Translate a docstring: backticks mark code, and an indented paragraph is preformatted."""
    paragraphs, section = [], None
    for paragraph in "\n".join(lines).split("\n\n"):
        indented = paragraph.startswith(" ")
        if not indented:
            section = SECTION.match(paragraph)
        if section and section[1] == "Example":  # A doctest block, in which nothing is markup.
            paragraphs.append(paragraph)
        elif indented and not section:
            body = "\n".join(f"   {line}" for line in paragraph.splitlines())
            paragraphs.append(f".. code-block:: text\n\n{body}")
        else:
            paragraphs.append(MARKUP.sub(escaped, paragraph))
    lines[:] = "\n\n".join(paragraphs).split("\n")


def is_foreign(app: Sphinx, what: str, name: str, obj: Any, skip: bool, options: Any) -> bool:
    """Also skip an option's default, such as `jnp.tanh`, which would bring JAX's docstring."""
    return skip or (callable(obj) and not getattr(obj, "__module__", "").startswith("jaxcells"))


def setup(app: Sphinx) -> None:
    """Choose the members, and translate their docstrings before Napoleon reads the sections."""
    app.connect("autodoc-skip-member", is_foreign)
    app.connect("autodoc-process-docstring", to_rst, priority=400)
