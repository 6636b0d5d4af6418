#!/bin/sh
# Installs the frameworks into a folder. aiperf's pins conflict with the others', so it has an environment of its own.
set -eu
folder=$1
"${PYTHON:-python3}" -m venv "$folder/clients"
"$folder/clients/bin/pip" install --quiet --disable-pip-version-check \
    'litellm[proxy]==1.108.22' langchain-openai==1.8.11 openai-agents==0.30.0
"${PYTHON:-python3}" -m venv "$folder/aiperf"
"$folder/aiperf/bin/pip" install --quiet --disable-pip-version-check aiperf==0.13.0
touch "$folder/.installed"
