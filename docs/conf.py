"""Sphinx's settings for `make docs`. The pages stay plain Markdown, as a git host shows it."""

import re

project = html_title = "Graphmill"
extensions = ["myst_parser"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**.md"]
exclude_patterns = [".*", "site"]
myst_heading_anchors = 4
highlight_language = "text"
html_theme = "furo"
html_copy_source = html_show_copyright = html_use_index = False


def _adapt(app, name, source):
    """Show a block's file name, and make the menu from the README's links."""
    text = re.sub(
        r'^```(\w+) title="(.+)"$', r"```{code-block} \1\n:caption: \2", source[0], flags=re.M
    )
    if name == root_doc:
        for title, section in re.findall(r"^#+ (.*)\n((?:[^#\n].*\n|\n)*)", text, re.M):
            if pages := re.findall(r"^\| \[.*?\]\((\S+)\.md\)", section, re.M):
                listed = "\n".join(pages)
                text += f"\n```{{toctree}}\n:hidden:\n:caption: {title}\n{listed}\n```\n"
    source[0] = text


def setup(app):
    app.connect("source-read", _adapt)
