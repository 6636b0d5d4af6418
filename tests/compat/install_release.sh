#!/bin/sh
# Installs the released version from git into an environment of its own, with the requirements that it locked.
# Its docs and example files are kept in FOLDER/release, where the tests read what it promised.
# Usage: install_release.sh FOLDER
set -eu
venv=${1:?give the folder for the environment}
commit=58c607a
torch=2.13.0
repository=$(dirname "$0")/../..

if ! git -C "$repository" cat-file -e "$commit^{commit}" 2>/dev/null; then
    echo "The release, commit $commit, is not in this checkout. In a shallow clone, run: git fetch --unshallow" >&2
    exit 1
fi

source=$(mktemp -d)
trap 'rm -rf "$source"' EXIT
git -C "$repository" archive --output "$source/release.tar" "$commit"
tar -x -f "$source/release.tar" -C "$source"

# With a checkout on the path, pip could take that for an installed warmroute.
unset PYTHONPATH
install() {
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --constraint "$source/requirements.lock" "$@"
}

echo "Installing the release, commit $commit, into $venv: a few minutes."
"${PYTHON:-python3}" -m venv "$venv"
# The released worker runs only on the CPU here, and Linux's default torch brings gigabytes of CUDA.
if [ "$(uname -s)" = Linux ]; then
    install "torch==$torch+cpu" 2>/dev/null || {
        install uv
        "$venv/bin/uv" pip install --python "$venv/bin/python" --torch-backend cpu "torch==$torch"
    }
fi
install "$source[worker,tracing]" "torch==$torch"

rm -rf "$venv/release"
mkdir "$venv/release"
cp -R "$source/README.md" "$source/docs" "$source/config" "$venv/release"
touch "$venv/.installed"
