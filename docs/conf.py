"""Sphinx's settings. From the top folder: sphinx-build -W -c docs . build/manual."""

import qrci

project, release = "qrci", qrci.__version__
extensions = ["myst_nb", "numpydoc", "sphinx.ext.autodoc"]
html_theme = "furo"

# The README and the notebooks are pages too, so the source is the top folder.
root_doc = "docs/index"
include_patterns = ["README.md", "docs/*.md", "examples/*.ipynb"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
# The notebooks hold their outputs, and the tests run them.
nb_execution_mode = "off"

default_role = "py:obj"
autodoc_default_options = {"members": True, "member-order": "bysource", "show-inheritance": True}
numpydoc_show_class_members = False
