"""An extension for griffe, which reads the docstrings for the API reference."""

import re

import griffe


class ExampleSections(griffe.Extension):
    """Renames each `Example:` section to `Examples:`, under which griffe shows doctests as code."""

    def on_instance(self, *, obj: griffe.Object, **kwargs: object) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)
