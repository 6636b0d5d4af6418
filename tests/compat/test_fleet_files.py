"""A fleet file that the release took is still valid, and still means the same."""

import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml

from tests.compat import released_docs
from tests.compat.facts import value_facts
from tests.compat.versions import CURRENT, VERSIONS, in_parallel

pytestmark = pytest.mark.compat

EVERY_KEY = Path(__file__).with_name("every_key.yaml")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The release's example files, those in its docs, and one with every key."""
    folder = tmp_path_factory.mktemp("fleets")
    for path in (EVERY_KEY, *released_docs.RELEASE_FILES.glob("config/*.yaml")):
        shutil.copy(path, folder)
    for number, block in enumerate(released_docs.code_blocks("yaml")):
        (folder / f"docs-{number}.yaml").write_text(block)
    (folder / "secret").write_text("token\n")
    return [path for path in sorted(folder.glob("*.yaml")) if re.search(r"^models:", path.read_text(), re.M)]


@pytest.fixture
def echoing_router():
    """The URL of an admin port that answers a plan with the body that it got."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            sent = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"revision": 1, "changes": [], "running": None, "sent": sent}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def variables(file):
    required = re.findall(r"\$\{([A-Z_]+)\}", file.read_text())
    return {name: "redis://127.0.0.1" if "REDIS" in name else name.lower() for name in required if name != "HOME"}


def schema_nodes(schema, path=""):
    """Each form that a value may take, with its place in the file."""
    yield path, schema
    for form in schema.get("anyOf", ()):
        yield from schema_nodes(form, path)
    if "items" in schema:
        yield from schema_nodes(schema["items"], f"{path}[]")
    for key, value in schema.get("properties", {}).items():
        yield from schema_nodes(value, f"{path}.{key}")


def schema_facts(schema):
    for path, node in schema_nodes(schema):
        types = node.get("type", [])
        yield from (f"{path} may be of type {name}" for name in ([types] if isinstance(types, str) else types))
        yield from (f"{path} may be {value}" for value in node.get("enum", ()))
        for rule in ("const", "default", "minimum", "exclusiveMinimum", "maximum"):
            if rule in node:
                yield f"{path} has the {rule} {node[rule]}"
        if "properties" in node:
            yield f"{path} requires {sorted(node.get('required', ()))}"


def keys(value, path=""):
    yield path
    if isinstance(value, list):
        for item in value:
            yield from keys(item, f"{path}[]")
    if isinstance(value, dict):
        for key, member in value.items():
            yield from keys(member, f"{path}.{key}")


def released_schema():
    return json.loads((released_docs.RELEASE_FILES / "config/fleet.schema.json").read_text())


def test_every_key_keeps_its_types_default_and_range(assert_kept):
    assert_kept(schema_facts(released_schema()), schema_facts(json.loads(CURRENT.output("check", "--schema"))))


def test_the_file_with_every_key_has_every_key_of_the_release():
    released = {path for path, _ in schema_nodes(released_schema()) if not path.endswith("[]")}
    assert released - set(keys(yaml.safe_load(EVERY_KEY.read_text()))) == set()


def test_each_file_is_valid_with_the_same_models_and_no_new_warning(assert_kept, files):
    def facts(version):
        reports = {file.name: version.json("check", file, variables=variables(file)) for file in files}
        return {fact for name, report in reports.items() for fact in value_facts(report, name)}

    assert len(files) >= 8
    assert_kept(*in_parallel(facts, VERSIONS))


def test_each_file_is_read_as_the_same_revision(assert_kept, files, echoing_router):
    def facts(version):
        flags = "--admin-url", echoing_router
        plans = {file.name: version.json("plan", file, *flags, variables=variables(file)) for file in files}
        return {fact for name, plan in plans.items() for fact in value_facts(plan["sent"], name)}

    assert_kept(*in_parallel(facts, VERSIONS))
