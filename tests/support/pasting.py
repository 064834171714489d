"""Does with a recipe's edits what a user would."""

import ast
import re
import textwrap


def paste(source, edits):
    lines = source.splitlines()
    for edit in reversed(sorted(edits, key=lambda edit: (edit["line"], edit["how"] != "before"))):  # noqa: C413
        at = edit["line"] - 1
        indent = re.match(" *", lines[at])[0]
        if edit["how"] == "arguments":
            statement, (given,) = ast.parse(lines[at].strip()), ast.parse(f"f({edit['code']})").body[0].value.keywords
            call = statement.body[0].value
            call.keywords = [*(each for each in call.keywords if each.arg != given.arg), given]
            lines[at] = indent + ast.unparse(statement)
        else:
            lines.insert(at + {"before": 0, "after": 1}[edit["how"]], textwrap.indent(edit["code"], indent))
    return "\n".join(lines) + "\n"
