from tests.support.processes import http, wait_for
from tests.support.traffic import words

KEYS = "--api-keys", "a:key-of-a", "b:key-of-b"
BODY = {"model": "m", "prompt": words(1, 200)}


def key(text):
    return {"Authorization": f"Bearer {text}"}


A, B = key("key-of-a"), key("key-of-b")


def status(router, headers=None, body=BODY):
    return router.post("/v1/completions", body, headers=headers).status_code


def cached_tokens(reply):
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def admin(router, path, body=None, method="POST", **options):
    return http.request(method, router.admin_url + path, json=body, **options)


def serving(router):
    wait_for(lambda: router._answers(f"{router.url}/readiness"), 120)
    return router


def restart(router):
    """After a kill -9."""
    router.kill()
    router.start()
    return serving(router)
