"""Sphinx's settings: `make docs`."""

project = "npu_kit"
extensions = ["myst_parser", "sphinx.ext.autodoc"]
html_theme = "furo"
html_title = "npu_kit"
html_show_copyright = False
myst_heading_anchors = 3
default_role = "code"  # docstrings mark code as Markdown does
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
