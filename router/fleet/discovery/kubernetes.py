"""Finds workers by a Kubernetes service's EndpointSlices, or by the pods that an InferencePool selects."""

import asyncio
from functools import partial

from ...config.schema import KubernetesSource
from .endpoint_slices import EndpointSlice, merge_slices
from .endpoints import Report
from .inference_pools import InferencePool, Pod, PoolSpec, pod_workers
from .kubernetes_access import Access
from .kubernetes_watch import Collection, Watch
from .reporting import ChangesOnly

_UNLISTED = "its pods have not been listed yet"


async def watch_kubernetes(spec: KubernetesSource, report: Report) -> None:
    """Reports the workers whenever they change, until cancelled."""
    if spec.inference_pool:
        await _PoolFollower(spec, ChangesOnly(report)).run()
    else:
        await _follow_service(spec, ChangesOnly(report))


async def _follow_service(spec: KubernetesSource, report: Report) -> None:
    def publish(slices: list[EndpointSlice], access: Access, fault: str | None) -> None:
        workers, problem = merge_slices(slices, spec, access.family)
        if not workers and not problem:
            service = f"the service {access.namespace}/{spec.service}"
            problem = f"{service} has no endpoints" if slices else f"{service} has no EndpointSlices; does it exist?"
        report(workers, fault or problem)

    query = {"labelSelector": f"kubernetes.io/service-name={spec.service}"}
    slices = Collection("EndpointSlices", "discovery.k8s.io", query)
    await Watch(spec, slices, EndpointSlice, publish, partial(report, None)).run()


class _PoolFollower:
    """Watches the InferencePool, and the pods that it selects now."""

    def __init__(self, spec: KubernetesSource, report: Report) -> None:
        self._spec = spec
        self._report = report
        self._selection: PoolSpec | None = None
        self._pod_watch: asyncio.Task[None] | None = None
        self._pool_problem: str | None = None
        self._pod_problem: str | None = None

    async def run(self) -> None:
        query = {"fieldSelector": f"metadata.name={self._spec.inference_pool}"}
        pools = Collection("InferencePools", "inference.networking.k8s.io", query)
        try:
            await Watch(self._spec, pools, InferencePool, self._note_pools, self._note_pool_problem).run()
        finally:
            if self._pod_watch:
                self._pod_watch.cancel()

    def _note_pools(self, pools: list[InferencePool], access: Access, fault: str | None) -> None:
        selection = pools[0].spec if pools else None
        problem = selection.problem if selection else "does not exist"
        if problem:
            selection = None
            problem = f"the InferencePool {access.namespace}/{self._spec.inference_pool} {problem}"
        if selection != self._selection:
            self._follow(selection)
        self._pool_problem = fault or problem
        if selection is None:
            self._report({}, self._pool_problem)
        elif self._pool_problem or self._pod_problem != _UNLISTED:
            self._note_pool_problem(self._pool_problem)

    def _follow(self, selection: PoolSpec | None) -> None:
        """The last workers stay until the new selection has been listed."""
        if self._pod_watch:
            self._pod_watch.cancel()
        self._selection = selection
        self._pod_problem = _UNLISTED
        if selection:
            pods = Collection("Pods", "", {"labelSelector": selection.label_selector})
            watch = Watch(self._spec, pods, Pod, partial(self._note_pods, selection), self._note_pod_problem)
            self._pod_watch = asyncio.create_task(watch.run())

    def _note_pods(self, selection: PoolSpec, pods: list[Pod], access: Access, fault: str | None) -> None:
        workers = pod_workers(pods, selection, self._spec.scheme, access.family)
        nothing = f"the InferencePool {access.namespace}/{self._spec.inference_pool} selects no running pod"
        self._pod_problem = fault or (None if workers else nothing)
        self._report(workers, self._pool_problem or self._pod_problem)

    def _note_pool_problem(self, problem: str | None) -> None:
        self._pool_problem = problem
        self._report(None, problem or self._pod_problem)

    def _note_pod_problem(self, problem: str) -> None:
        self._pod_problem = problem
        self._report(None, self._pool_problem or problem)
