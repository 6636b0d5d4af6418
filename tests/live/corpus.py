"""Text that nobody wrote for these tests: the Markdown descriptions and Python files of the installed packages."""

import functools
from importlib import metadata

MIN_DOCUMENT_BYTES = 2000
FILES_PER_PACKAGE = 10


def _packages():
    return sorted((each for each in metadata.distributions() if each.name != "warmroute"), key=lambda each: each.name)


@functools.cache
def _markdown_pages():
    described = [each.metadata.json for each in _packages()]
    pages = [
        each.get("description", "") for each in described if "markdown" in each.get("description_content_type", "")
    ]
    return [page for page in pages if len(page) >= MIN_DOCUMENT_BYTES]


@functools.cache
def _source_files():
    sources = []
    for package in _packages():
        files = [
            file for file in package.files or () if file.suffix == ".py" and (file.size or 0) >= MIN_DOCUMENT_BYTES
        ]
        sources += [file.read_text() for file in sorted(files)[:FILES_PER_PACKAGE]]
    return sources


def markdown(rng, max_bytes):
    return _excerpt(rng, rng.choice(_markdown_pages()), max_bytes)


def source(rng, max_bytes):
    return _excerpt(rng, rng.choice(_source_files()), max_bytes)


def _excerpt(rng, document, max_bytes):
    """Cut anywhere, even inside a word or a run of spaces. A limit in bytes is also one in tokens."""
    length = rng.randint(max_bytes // 3, max_bytes)
    start = rng.randrange(len(document) - length)
    return document[start : start + length].encode()[:length].decode(errors="ignore")
