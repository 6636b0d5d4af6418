"""The routes that the inference port forwards. All others are refused, so no engine's controls can be reached."""

import re
from collections.abc import Sequence

from worker.protocol.errors import RequestError

from ..config.web_addresses import ANY_REST, PLAIN_SEGMENT

REALTIME = "/v1/realtime"  # the one WebSocket

# vLLM's and SGLang's inference routes, and the rest of OpenAI's that other servers have. A POST never ends in an
# {id}, since a later control route could pass for one.
FORWARDED = {
    "POST": """
        /v1/chat/completions /v1/completions /v1/responses /v1/messages /generate /inference/v1/generate
        /v1/chat/completions/batch /v1/decisions /v1/systemone /v1/moderations

        /v1/embeddings /pooling /classify /v1/classify /score /v1/score /rerank /v1/rerank /v2/rerank

        /tokenize /v1/tokenize /detokenize /v1/detokenize /v1/messages/count_tokens /v1/responses/input_tokens
        /v1/chat/completions/render /v1/completions/render /v1/responses/render /v1/messages/render
        /v1/chat/completions/derender /v1/completions/derender

        /v1/audio/transcriptions /v1/audio/translations /v1/audio/speech
        /v1/images/generations /v1/images/edits /v1/images/variations
        /v1/videos /v1/videos/sync /v1/videos/{id}/remix /v1/meshes /v1/actions/generations

        /v1/responses/compact /v1/responses/{id}/cancel /v1/conversations /v1/conversations/{id}/items
        /v1/files /v1/batches /v1/batches/{id}/cancel
    """.split(),
    "GET": """
        /v1/responses/{id} /v1/responses/{id}/input_items
        /v1/conversations/{id} /v1/conversations/{id}/items /v1/conversations/{id}/items/{id}
        /v1/files /v1/files/{id} /v1/files/{id}/content /v1/batches /v1/batches/{id}
        /v1/videos /v1/videos/{id} /v1/videos/{id}/content /v1/meshes /v1/meshes/{id} /v1/meshes/{id}/content
        /v1/images/{id}/content /v1/audio/voices /v1/actions/metadata /v1/realtime
    """.split(),
    "DELETE": """
        /v1/responses/{id} /v1/conversations/{id} /v1/conversations/{id}/items/{id}
        /v1/files/{id} /v1/videos/{id} /v1/meshes/{id} /v1/actions/sessions/{id}
    """.split(),
    "PUT": ["/v1/rerank"],
}


class AllowedRoutes:
    """`FORWARDED`, and the operator's `extra_paths` with any method."""

    def __init__(self, extra_paths: Sequence[str] = ()) -> None:
        self._extra = _pattern(extra_paths)
        self._by_method = {method: _pattern(paths) for method, paths in FORWARDED.items()}
        self._by_method["HEAD"] = self._by_method["GET"]
        self._by_method["OPTIONS"] = _pattern([path for paths in FORWARDED.values() for path in paths])
        self._plain_posts = frozenset(path for path in FORWARDED["POST"] if "{" not in path)

    def check(self, method: str, path: str) -> None:
        """Raises RequestError for a route that is not forwarded."""
        if method == "POST" and path in self._plain_posts:
            return
        methods = [each for each, pattern in self._by_method.items() if pattern.fullmatch(path)]
        if method in methods or self._extra.fullmatch(path):
            return
        if methods:
            allowed = ", ".join(methods)
            message = f"Method Not Allowed: {path[:200]} takes {allowed}"
            raise RequestError(message, status=405, headers={"Allow": allowed})
        message = f"Not Found: {method} {path[:200]}. The router forwards only inference routes, and its --extra-paths"
        raise RequestError(message, status=404)


def _pattern(paths: Sequence[str]) -> re.Pattern[str]:
    """Only plain segments match, so that no worker can read a path as another one."""
    choices = "|".join(map(re.escape, paths)) or "(?!)"
    choices = choices.replace(re.escape("{id}"), PLAIN_SEGMENT)
    choices = choices.replace(re.escape(ANY_REST), f"(?:/{PLAIN_SEGMENT})*")
    return re.compile(f"(?:{choices})/?", re.ASCII)
