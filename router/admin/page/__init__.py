"""The status page as one document. Its Content-Security-Policy allows only its own style and script, by hash."""

import base64
import functools
import hashlib
from importlib.resources import files

from aiohttp import web

# They share one scope.
_SCRIPTS = [
    f"{name}.js" for name in "elements charts service workers requests sections pasted explanation main".split()
]


def page_reply(status: int) -> web.Response:
    document, policy = _assemble()
    headers = {
        "Content-Security-Policy": policy,
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "no-referrer",
        "Cache-Control": "no-store",
    }
    return web.Response(text=document, status=status, headers=headers, content_type="text/html")


@functools.cache
def _assemble() -> tuple[str, str]:
    style = _read("style.css")
    script = "\n".join(map(_read, _SCRIPTS))
    document = _read("index.html").replace("<style></style>", f"<style>{style}</style>")
    document = document.replace("></script>", f">{script}</script>")
    policy = (
        f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
    return document, policy


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
