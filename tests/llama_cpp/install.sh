#!/bin/sh
# Installs llama.cpp from conda-forge into the folder given.
set -eu
installer=$(command -v micromamba || command -v mamba || command -v conda) || {
    echo "Install micromamba, mamba or conda: llama.cpp comes from conda-forge." >&2
    exit 1
}
rm -rf "$1"
"$installer" create --yes --quiet --prefix "$1" --override-channels --channel conda-forge 'llama.cpp=*=cpu*' gguf
touch "$1/.installed"
