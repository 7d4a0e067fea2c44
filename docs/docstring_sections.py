"""An extension for griffe, which reads the docstrings for the API reference."""

import re

import griffe


class DocstringSections(griffe.Extension):
    """Adapts two sections of the project's docstrings to the spelling that griffe expects."""

    def on_instance(self, *, obj: griffe.Object, **kwargs: object) -> None:
        if obj.docstring:
            # Doctests are shown as code only under "Examples:".
            text = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)
            # Text before a result's first colon would be taken for its type, so give an empty one.
            obj.docstring.value = re.sub(r"(?m)^(Returns|Yields):\n    ", r"\g<0>: ", text)
