#!/bin/sh
# Installs SGLang for the CPU into an environment of its own. conda-forge supplies a torchvision that works there.
# Usage: install_sglang.sh FOLDER
set -eu
folder=$(realpath -m "${1:?give the folder for the environment}")
sglang=sglang==1.0.1

command -v micromamba >/dev/null || {
    echo "Install micromamba, so that it is on the PATH: SGLang's CPU torch and torchvision come from conda-forge." >&2
    exit 1
}

install() {
    "$folder/bin/python" -m pip install --quiet --no-warn-conflicts --disable-pip-version-check \
        --root-user-action ignore "$@"
}

echo "Installing $sglang into $folder: a few minutes, and 3.6 GB."
[ -d "$folder/conda-meta" ] ||
    micromamba create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge \
        python=3.11 pip 'torchvision=0.28.0=cpu*'
# SGLang's own requirements bring CUDA. These are the ones that its server imports on a CPU.
install torch==2.13.0 aiohttp anthropic apache-tvm-ffi==0.1.11 blake3 compressed-tensors==0.18.0 dill distro \
    easydict einops fastapi gguf IPython jsonschema 'llguidance<2' 'meteorjson>=3.13,<4' msgspec openai==2.8.0 \
    openai-harmony==0.0.4 partial_json_parser prometheus-client protobuf psutil pybase64 python-dateutil \
    python-multipart pyzmq requests scipy sentencepiece==0.2.1 setproctitle soundfile==0.13.1 tiktoken \
    tokenizers==0.23.2 transformers==5.19.0 triton uvicorn uvloop watchfiles xgrammar==0.2.9 xxhash zstandard
install --no-deps "$sglang"

cat >"$folder/lib/python3.11/site-packages/sgl_kernel.py" <<'PYTHON'
"""Takes the place of SGLang's compiled kernels, which it imports but does not call with torch's own attention."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name}")

    return missing
PYTHON
touch "$folder/.installed"
