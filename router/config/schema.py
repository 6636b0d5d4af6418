"""`FleetSpec`: the models that a fleet serves and their pools. A revision in Redis holds them in this shape."""

from typing import Annotated, Literal

from msgspec import Meta

from worker.protocol.pins import NamedPin

from .declaration import Count, Format, Name, Port, Seconds, Section, Setting, Share
from .policy_names import DEFAULT_POLICY, OUR_POLICIES

ANY_MODEL = ""  # the one model of a router without a fleet file, which stands for whatever its workers serve

TokenizerMode = Literal["auto", "local", "engine"]
WorkerRole = Literal["prefill", "decode", "both"]
TransferName = Literal["nixl", "sglang", "warmroute"]
SplitMode = Literal["auto", "always", "never"]
Scheme = Annotated[
    Literal["http", "https"],
    Setting("how the workers are called. With https, a worker's certificate must name its IP address"),
]


class LeaseSource(Section, frozen=True):
    """Discovery by the leases that workers and sidecars keep in Redis."""

    id_prefix: Annotated[str, Setting("only the workers whose id starts with this")] = ""


class DnsSource(Section, frozen=True):
    """Discovery by the addresses of a DNS name."""

    name: Annotated[Name, Setting("each of its A and AAAA records is a worker", format=Format.HOST_NAME)]
    port: Annotated[Port, Setting("the workers' port")]
    scheme: Scheme = "http"
    interval_s: Annotated[float, Meta(ge=0.1, le=3600), Setting("the time between lookups")] = 5.0


class KubernetesSource(Section, frozen=True):
    """Discovery by a service's EndpointSlices, or by the pods that an InferencePool selects."""

    service: Annotated[
        Name | None, Setting("the service's name. Give this or `inference_pool`", format=Format.KUBERNETES_NAME)
    ] = None
    namespace: Annotated[
        Name | None, Setting("the namespace of either", "the router's own", Format.KUBERNETES_NAME)
    ] = None
    port: Annotated[
        Port | Name | None,
        Setting(
            "a port's name in the service, or its number on the pods (the `targetPort`)",
            "the service's only TCP port",
            Format.KUBERNETES_NAME,
        ),
    ] = None
    scheme: Scheme = "http"
    api_url: Annotated[str | None, Setting("the API server", "that of the router's pod", Format.SERVER_URL)] = None
    token_file: Annotated[
        str | None, Setting("a file with a bearer token for the API", "that of the router's pod", Format.FILE)
    ] = None
    ca_file: Annotated[
        str | None,
        Setting("the certificates that the API's is checked against", "those of the router's pod", Format.FILE),
    ] = None
    inference_pool: Annotated[
        Name | None,
        Setting(
            "the name of [an InferencePool](kubernetes.md#find-workers-by-an-inferencepool)", format=Format.HOST_NAME
        ),
    ] = None


class LocalSource(Section, frozen=True):
    """Workers that `warmroute up` runs as its child processes."""

    workers: Annotated[int, Meta(ge=1, le=256), Setting("how many to start")] = 1
    args: Annotated[
        tuple[str, ...],
        Setting(
            "further [flags of `warmroute worker`](api.md#servers), other than `--model`, "
            "`--served-model-name`, `--host` and `--port`",
            format=Format.SHELL_WORD,
        ),
    ] = ()


class PoolSpec(Section, frozen=True):
    """A group of a model's workers, with one way to discover them and a share of the traffic."""

    name: Annotated[Name, Setting("unique within the model")] = "default"
    weight: Annotated[
        float,
        Meta(ge=0, le=1e6),
        Setting("the pool's share of traffic, relative to the other pools' weights. They cannot all be 0"),
    ] = 100
    urls: Annotated[
        tuple[str, ...] | None,
        Setting(
            "the workers' URLs. A missing scheme and a trailing `/v1` are forgiven. A URL may appear once in the file",
            format=Format.SERVER_URL,
        ),
    ] = None
    leases: Annotated[
        LeaseSource | None,
        Setting(
            "the workers with a lease in Redis. Short form: `leases: true`. Without `redis.url`, `check` warns",
            switch=True,
        ),
    ] = None
    dns: Annotated[
        DnsSource | None,
        Setting(
            "[the addresses of a name](rollouts.md#pools). Short form: `dns: NAME:PORT`", short_form=("name", "port")
        ),
    ] = None
    kubernetes: Annotated[
        KubernetesSource | None,
        Setting(
            "[a service's endpoints](kubernetes.md#how-routers-find-pods). Short form: `kubernetes: SERVICE`",
            short_form=("service",),
        ),
    ] = None
    local: Annotated[
        LocalSource | None,
        Setting(
            "workers that `warmroute up FILE` starts and restarts; no other command runs them. Needs a `source`. "
            "Short form: `local: 2`",
            short_form=("workers",),
            switch=True,
        ),
    ] = None
    size: Annotated[Count | None, Setting("how many workers the pool's whole share needs", "all that are found")] = None
    feed_port: Annotated[Port | None, Setting("the port of a [sidecar](engines.md) on each worker's host")] = None
    source: Annotated[
        str | None,
        Setting("for a pool that runs other weights", "the model's", Format.MODEL_SOURCE),
    ] = None
    revision: Annotated[str | None, Setting("for a pool that runs another hub revision", "the model's")] = None
    chat_template: Annotated[
        str | None, Setting("for a pool that has another template", "the model's", Format.TEMPLATE)
    ] = None
    max_concurrent: Annotated[
        Count | None,
        Setting(
            "the most requests on each worker, from all routers. For engines whose capacity is unknown, so that "
            "the rest wait in [the queue](how-it-works.md#the-queue), where priorities and fairness apply"
        ),
    ] = None
    role: Annotated[
        WorkerRole,
        Setting(
            "its workers' part in [split prefill and decode](moving-kv.md#split-prefill-and-decode). The weights of "
            "`prefill` pools are relative to each other"
        ),
    ] = "both"
    peer_port: Annotated[
        Port | None, Setting("the port of [vLLM's peer tier](moving-kv.md#vllms-peer-tier) on each worker's host")
    ] = None


class AdapterSpec(Section, frozen=True):
    """A LoRA adapter that the routers keep loaded."""

    name: Annotated[Name, Setting("what clients ask for as their `model`; unique in the file")]
    path: Annotated[
        Annotated[str, Meta(min_length=1, max_length=4096)],
        Setting("where the engine finds it: a folder on the engine's host, or a hub name"),
    ]
    replicas: Annotated[Count | None, Setting("how many workers of each pool load it", "all")] = None


class Gates(Section, frozen=True):
    """The canary thresholds that new pools must meet at each rollout step."""

    max_error_rate: Annotated[Share, Setting("the limit on errors, as a share of requests")] = 0.02
    max_ttft_ratio: Annotated[
        float, Meta(ge=1, le=1e6), Setting("the limit on time to first token, as a multiple of the old pools'")
    ] = 1.5
    max_hit_rate_drop: Annotated[
        Share, Setting("how far the hit rate may fall below the old pools'. 1 turns this gate off")
    ] = 0.2
    min_samples: Annotated[int, Meta(ge=0, le=1 << 30), Setting("the requests needed before the gates judge")] = 20


class RolloutSpec(Section, frozen=True):
    """How a model's traffic moves from its old pools to new ones."""

    steps: Annotated[
        tuple[Annotated[float, Meta(gt=0, le=100)], ...], Setting("percentages of the move, rising to 100")
    ] = (10, 50, 100)
    step_s: Annotated[Seconds, Setting("the least time at each step")] = 60.0
    pause_s: Annotated[Seconds, Setting("a conversation that has been silent this long counts as new")] = 60.0
    ready_timeout_s: Annotated[Seconds, Setting("the longest wait for the new workers to be ready")] = 900.0
    gates: Annotated[Gates, Setting("what the new pools must meet at each step")] = Gates()


# Workers read pins too, so the protocol declares their types and defaults.
_PIN_FIELDS = {
    "name": Setting("unique in the file"),
    "messages": Setting("the prefix, as chat messages. Give these or `prompt`"),
    "prompt": Setting("the prefix, as text or token ids"),
    "tools": Setting("the tools, as in the requests that are to match"),
    "chat_template_kwargs": Setting("variables for the template, as in the requests that are to match"),
    "add_generation_prompt": Setting("end the prefix with the opening of the assistant's turn"),
    "cache_salt": Setting("the salt of the requests that are to match"),
    "ttl_s": Setting("when it lapses, counted from the revision that added or last changed it", "never"),
    "model": Setting("not needed; it cannot name another model", "the one that lists the pin"),
    "replicas": Setting("how many workers hold it"),
    "tenants": Setting("[whom it is kept for](cache.md#with-tenants)", "those that have lately sent its prefix"),
}


class ModelSpec(Section, frozen=True, kw_only=True):
    """A model that clients can ask for, and the pools that serve it."""

    name: Annotated[Name, Setting("what clients ask for and workers serve. Names and aliases are unique in the file")]
    aliases: Annotated[
        tuple[Name, ...], Setting("other names that clients may use; rewritten to `name` in the forwarded body")
    ] = ()
    source: Annotated[
        str | None,
        Setting(
            "a hub name or a folder: the tokenizer and template, and the weights of `local` workers",
            format=Format.MODEL_SOURCE,
        ),
    ] = None
    revision: Annotated[str | None, Setting("the hub revision of `source`")] = None
    chat_template: Annotated[
        str | None,
        Setting("the template that the engines were given: a file, or its text", "the source's", Format.TEMPLATE),
    ] = None
    tokenizer: Annotated[
        TokenizerMode | None,
        Setting(
            "[who makes the tokens](engines.md#who-makes-the-tokens); `auto` checks the router's against each engine's",
            "auto",
        ),
    ] = None
    policy: Annotated[
        str | None,
        Setting(
            f"how to [choose a worker](how-it-works.md): {', '.join(OUR_POLICIES)}, or the name of "
            "[your own policy](api.md#your-own-policy), from `policies` or an entry point",
            DEFAULT_POLICY,
            Format.POLICY,
        ),
    ] = None
    pools: Annotated[
        tuple[PoolSpec, ...], Setting("the [groups of workers](rollouts.md#pools) that serve the model; at least one")
    ]
    pins: Annotated[
        tuple[NamedPin, ...],
        Setting("[prefixes to keep cached](cache.md#pin-a-prefix), across the fleet", members=_PIN_FIELDS),
    ] = ()
    rollout: Annotated[RolloutSpec, Setting("[how traffic moves](rollouts.md#roll-out-a-pool) to new pools")] = (
        RolloutSpec()
    )
    adapters: Annotated[
        tuple[AdapterSpec, ...], Setting("[LoRA adapters](engines.md#lora-adapters) to keep loaded")
    ] = ()
    wait_for_workers_s: Annotated[
        Seconds,
        Setting(
            "how long a request waits while the model has no ready worker, as when it "
            "[scales from zero](kubernetes.md#scaling-from-zero)"
        ),
    ] = 0.0
    kv_transfer: Annotated[
        TransferName | None, Setting("the protocol between `prefill` and `decode` pools", "their engine's")
    ] = None
    split: Annotated[
        SplitMode, Setting("[when a request is split](moving-kv.md#when-a-request-is-split); `auto` prices it")
    ] = "auto"


class FleetSpec(Section, frozen=True):
    """The part of a fleet file that replicas share, and that `warmroute apply` sends.

    It arrives over the network, so it holds no secret of the router's and names no code to import.
    """

    models: Annotated[tuple[ModelSpec, ...], Setting("the models that the fleet serves")]
