"""What may be a key or a token."""

import re

from ..protocol.errors import SetupError

# What a shell, Kubernetes, cmd.exe or a template leaves behind when it fills nothing in.
_PLACEHOLDER = re.compile(r"\$[A-Za-z_]\w*|\$\{.*\}|\$\(.*\)|%\w+%|\{\{.*\}\}|<no value>", re.ASCII)


def check_secret(text: str) -> str:
    """Returns it without surrounding space. Raises SetupError, which never quotes it."""
    text = text.strip()
    if not text:
        raise SetupError("is empty")
    if _PLACEHOLDER.fullmatch(text):
        raise SetupError(
            "names a variable that was not filled in, so anyone could guess it; a fleet file takes ${NAME}"
        )
    if not (text.isascii() and text.isprintable()):
        raise SetupError("must be printable ASCII, which is all that a header carries; look for curly quotes")
    return text
