"""Sphinx's settings. `python tasks.py docs` builds the site."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import bpnet
from bpnet._parts.part import Part

DOCS = Path(__file__).parent

project = "bpnet"
release = bpnet.__version__
extensions = ["myst_parser", "numpydoc", "sphinx.ext.autosummary"]
html_theme = "furo"
html_show_copyright = False
html_show_sourcelink = False
default_role = "py:obj"
myst_heading_anchors = 3
templates_path = ["templates"]
exclude_patterns = ["templates"]

autodoc_typehints = "none"  # the docstrings give shapes, which say more
autodoc_member_order = "groupwise"
numpydoc_show_class_members = False
numpydoc_validation_checks = {"PR01", "PR02", "RT01"}  # each parameter and result is there
# Users do not build these themselves.
numpydoc_validation_exclude = {r"bpnet\.(ActivationLayer|ActivationNeuron|History|Learner)$"}


def is_internal(app: Any, what: str, name: str, member: Any, skip: bool, options: Any) -> bool:
    """Whether to leave a class's member out. Settings stand under the class's parameters."""
    if skip or what == "module":
        return skip
    code = inspect.unwrap(getattr(member, "fget", member))
    module = inspect.getmodule(code) if inspect.isfunction(code) else None
    if module is None or not module.__name__.startswith("bpnet"):
        return True
    owner = getattr(module, code.__qualname__.split(".")[0])
    return issubclass(owner, Part) and not re.fullmatch("function|derivative2?", name)


def run_examples(app: Any) -> None:
    """Write a page for each example, with what it printed and what it drew."""
    folder = DOCS / "generated" / "examples"
    folder.mkdir(parents=True, exist_ok=True)
    for path in sorted(DOCS.parent.glob("examples/*.py")):
        code = path.read_text(encoding="utf-8")
        parts = [f"# {path.name}", f"```python\n{code}```"]
        if "import torch" not in code:  # which is too large to install for one page
            command = [sys.executable, "-u", "-X", "utf8", path]
            printed = subprocess.check_output(
                command, cwd=folder, stderr=subprocess.STDOUT, encoding="utf-8"
            ).replace(f"{path.parent}{os.sep}", "")
            parts.append(f"It prints:\n\n```text\n{printed}```")
        if (folder / f"{path.stem}.png").exists():
            parts.insert(1, f"![The example's plot]({path.stem}.png)")
        (folder / f"{path.stem}.md").write_text("\n\n".join(parts), encoding="utf-8")


def link_examples(app: Any, page: str, source: list[str]) -> None:
    """Point the links that lead to an example's file at its page."""
    source[0] = re.sub(r"\]\(\.\./(examples/\w+)\.py\)", r"](generated/\1.md)", source[0])


def setup(app: Any) -> None:
    app.connect("builder-inited", run_examples)
    app.connect("autodoc-skip-member", is_internal)
    app.connect("source-read", link_examples)
