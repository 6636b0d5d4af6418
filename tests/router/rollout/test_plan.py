from router.rollout.plan import describe_changes
from tests.support.rollouts import models


def test_a_new_pool_that_drops_or_changes_the_tokenizer_says_so():
    blue, green = ({"name": name, "urls": [f"http://{name}:8000"]} for name in ("blue", "green"))
    old = models(blue, source="org/model")
    assert "m: pool green: source: org/model -> unset" in describe_changes(old, models(green))
    assert not [line for line in describe_changes(old, models(green, source="org/model")) if "source" in line]
