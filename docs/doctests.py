"""Shows the examples in docstrings as code in the API reference."""

import re

import griffe


class FencedExamples(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            text = obj.docstring.value
            obj.docstring.value = re.sub(r"^>>> .*(\n.+)*", r"```\n\g<0>\n```", text, flags=re.M)
