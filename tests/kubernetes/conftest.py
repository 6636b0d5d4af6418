import pytest

from tests.kubernetes.cluster import Cluster
from tests.kubernetes.kubelet import Kubelet
from tests.kubernetes.sandbox import make_network


@pytest.fixture(scope="session")
def network():
    make_network()


@pytest.fixture(scope="session")
def cluster(network, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster.start()


@pytest.fixture
def namespace(cluster):
    return cluster.namespace()


@pytest.fixture
def kubelet(cluster, namespace, tmp_path, tiny_model):
    with Kubelet(cluster, namespace, tmp_path, tiny_model) as kubelet:
        yield kubelet
