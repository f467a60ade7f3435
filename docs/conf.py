"""Sphinx's settings: `make docs`."""

project = "npu_kit"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = "npu_kit"
html_show_copyright = False
html_static_path = html_css_files = ["manual.css"]
myst_heading_anchors = 3
default_role = "code"  # docstrings mark code as Markdown does
smartquotes = False  # or a value such as "fused" could not be copied
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "none"  # the docstrings say in words what each argument takes
napoleon_use_param = napoleon_use_rtype = napoleon_attr_annotations = False
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"
