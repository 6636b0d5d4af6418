#!/bin/sh
# Installs the programs of `make test-kubernetes` from conda-forge into the folder given.
set -eu
[ "$(uname -s)" = Linux ] || { echo "These tests need Linux's namespaces." >&2; exit 1; }
installer=$(command -v micromamba || command -v mamba || command -v conda) || {
    echo "Install micromamba, mamba or conda: the Kubernetes programs come from conda-forge." >&2
    exit 1
}
echo "Installing a Kubernetes control plane, Helm and Compose into $1 (750 MB)."
rm -rf "$1"
"$installer" create --yes --quiet --prefix "$1" --override-channels --channel conda-forge \
    kubernetes-server=1.34 kubernetes-client=1.34 etcd kubernetes-helm=4 docker-compose bubblewrap
touch "$1/.installed"
