"""Finds a model's files, in a folder or on the Hugging Face hub, and reads the small ones."""

import contextlib
import errno
import json
import sys
from pathlib import Path
from typing import Any

from ..files.text_files import load_text
from ..protocol.errors import SetupError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# A cache that lacks one of these, where the repository has it, would give wrong tokens.
_NEEDED_FILES = (
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
# The first two count only beside an old tokenizer_config.json. A Mistral repository may have only the third.
_OPTIONAL_FILES = ("special_tokens_map.json", "added_tokens.json", "params.json")
_WORKER_FILES = ("generation_config.json", "*.safetensors", "model.safetensors.index.json")
_SIGNS_OF_A_MODEL = frozenset(
    ("config.json", "params.json", "tokenizer_config.json", "tekken.json", "tiktoken.model", "tokenizer.model")
)
# The hub's `*` also matches `/`. Subfolders and `consolidated` files hold the same weights in other layouts.
_DUPLICATE_WEIGHTS = ("*/*.safetensors", "consolidated*")


class NoTokenizerError(SetupError):
    """A model whose tokenizer is in another format than tokenizer.json. Only its engine can tokenize for it."""


class HubUnavailableError(SetupError):
    """The hub is busy, failing or out of reach, so a later download may succeed."""


def fetch_model(model: str, *, weights: bool, revision: str | None = None) -> Path:
    """The folder that holds `model`: the folder of that name, or else a download of `revision` from the hub.

    With `weights`, it has all that our worker needs. The hub's client reads HF_TOKEN and HF_HUB_OFFLINE.
    """
    folder = Path(model).expanduser()
    if not model or not folder.is_dir():
        if folder.is_file():
            raise SetupError(f"{model} is a file: give the folder that holds the model's tokenizer.json")
        if not model or model.startswith((".", "/", "~")) or model.count("/") > 1:
            raise SetupError(f"there is no folder {model!r}: give a model's folder, or a hub name like {DEFAULT_MODEL}")
        folder = _download(model, weights, revision or None)
    if weights and not (folder / "tokenizer.json").is_file():
        raise SetupError(f"{model} has no tokenizer.json: use a model that has one, or save one with transformers")
    if weights and not any(folder.glob("*.safetensors")):
        raise SetupError(f"{model} has no .safetensors weights: use a model that has them, or convert its weights")
    return folder


def require_tokenizer(folder: Path) -> None:
    if (folder / "tokenizer.json").is_file():
        return
    name = hub_name(folder) or folder
    if file_names(folder).isdisjoint(_SIGNS_OF_A_MODEL):
        raise SetupError(f"{name} has no tokenizer.json and no config.json: give a model's folder or its hub name")
    raise NoTokenizerError(f"{name} has no tokenizer.json, so only its engine can tokenize its prompts")


def hub_name(folder: Path) -> str:
    """The hub's cache keeps a model in models--OWNER--NAME/snapshots/COMMIT. Empty for any other folder."""
    kind, _, name = folder.parent.parent.name.partition("--")
    return name.replace("--", "/") if kind == "models" and folder.parent.name == "snapshots" else ""


def file_names(folder: Path) -> frozenset[str]:
    """The folder's files. For a download, also the rest of its repository, as the hub's cache has listed it."""
    names = {path.name for path in folder.glob("*")}
    if repository := hub_name(folder):
        from huggingface_hub import errors, get_cached_repo_tree

        with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
            listing = get_cached_repo_tree(repository, revision=folder.name, cache_dir=folder.parents[2])
            names |= {file.path for file in listing}
    return frozenset(names)


def read_config(path: Path) -> dict[str, Any]:
    """An optional JSON file's object, which is empty when the file is absent."""
    if not path.exists():
        return {}
    try:
        config = json.loads(load_text(path))
    except ValueError as error:
        raise SetupError(f"{path} is not valid JSON ({error}): repair it or download it again") from error
    if not isinstance(config, dict):
        raise SetupError(f"{path} must hold a JSON object: repair it or download it again")
    return config


def _download(name: str, weights: bool, revision: str | None) -> Path:
    # Imported here because it is slow, and every command reads DEFAULT_MODEL.
    from huggingface_hub import constants, errors, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    needed = [*_NEEDED_FILES, *(_WORKER_FILES if weights else ())]

    def snapshot(*, cached: bool) -> Path:
        # Only weights take long enough for a progress bar, and a log is no place for one.
        with contextlib.nullcontext() if weights and sys.stderr.isatty() else disable_progress_bars():
            folder = snapshot_download(
                name,
                revision=revision,
                allow_patterns=needed if cached else [*needed, *_OPTIONAL_FILES],
                ignore_patterns=list(_DUPLICATE_WEIGHTS),
                local_files_only=cached,
            )
        return Path(folder)

    try:
        return snapshot(cached=False)
    except errors.HFValidationError as error:
        raise SetupError(f"{name!r} is neither a folder nor a hub name like {DEFAULT_MODEL}") from error
    except errors.GatedRepoError as error:
        raise SetupError(f"{name} is gated: accept its terms on its hub page, then set HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        raise SetupError(f"{name} has no revision {revision!r}: give one of its branches, tags or commits") from error
    except errors.RepositoryNotFoundError as error:
        raise SetupError(
            f"{name} is neither a folder nor a model on the hub: check the name, or set HF_TOKEN if it is private"
        ) from error
    except Exception as error:
        # The hub's HTTP library, and so its errors, differ between releases; not all fall back to the cache.
        try:
            return snapshot(cached=True)
        except OSError:
            if constants.HF_HUB_OFFLINE:
                raise SetupError(
                    f"HF_HUB_OFFLINE is set, and {name} ({revision or 'main'}) is not whole in the hub's cache: "
                    "download it once without that variable, or give a model's folder"
                ) from error
            reason = str(error.__cause__ or error).strip().partition("\n")[0]
            kind = HubUnavailableError if _may_pass(error.__cause__ or error) else SetupError
            raise kind(
                f"cannot download {name} ({reason}): check the name and the connection, or give a model's folder"
            ) from error


def _may_pass(error: BaseException) -> bool:
    """False for a refusal that would only be repeated, and for a cache that cannot be written."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(status, int):
        return status in (408, 429) or status >= 500
    return getattr(error, "errno", None) not in (errno.EACCES, errno.EROFS, errno.ENOSPC)
