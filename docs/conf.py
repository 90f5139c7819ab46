"""Sphinx's settings for `make docs`."""

import sublayers

project, release = "sublayers", sublayers.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_show_copyright = "furo", False

# Pages and docstrings are written to be read on a forge and in `help` as well.
myst_heading_anchors = 3
default_role = "code"

autodoc_default_options = {"members": True}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True
maximum_signature_line_length = 100
