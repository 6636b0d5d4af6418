"""How many blocks each tier of the cache gets. Pure arithmetic on sizes that the caller measures."""

from msgspec import Struct

from ..protocol.errors import SetupError

_CPU_DEFAULT_TOKENS = 32768
_CPU_DEFAULT_SHARE = 0.25  # of the memory that the weights leave: several workers often share one machine
_GPU_HEADROOM_SHARE = 0.05  # of the card, for fragmentation and for kernels that are loaded later
_GPU_RESERVE_BYTES = 1 << 30  # even beside a cache of a given size: graphs and cuBLAS take theirs after the trial step
_MOST_HOST_SHARE = 0.8  # of the memory that is left. Page-locked memory cannot be reclaimed


class Room(Struct, frozen=True):
    """The memory in which a tier may lie."""

    name: str
    limit_bytes: int
    default_bytes: int = 0


def cpu_room(free_bytes: int, token_bytes: int) -> Room:
    return Room("memory", free_bytes, min(_CPU_DEFAULT_TOKENS * token_bytes, int(free_bytes * _CPU_DEFAULT_SHARE)))


def gpu_room(free_bytes: int, total_bytes: int, step_bytes: int) -> Room:
    left_bytes = free_bytes - step_bytes
    headroom_bytes = max(_GPU_RESERVE_BYTES, int(total_bytes * _GPU_HEADROOM_SHARE))
    return Room("GPU memory", left_bytes - _GPU_RESERVE_BYTES, left_bytes - headroom_bytes)


def host_room(free_bytes: int) -> Room:
    return Room("memory", int(free_bytes * _MOST_HOST_SHARE))


def default_step_tokens(path: str) -> int:
    """Plain torch prefills so slowly, and masks so wastefully, that a long chunk would stall every stream."""
    return 512 if path == "torch" else 8192


def check_sizes(block_size: int, cache_tokens: int | None, host_cache_tokens: int, step_tokens: int | None) -> None:
    """Refuse what is wrong for any model, before one is loaded."""
    if block_size < 1:
        raise SetupError(f"the block size must be at least 1, not {block_size}")
    if step_tokens is not None and step_tokens < 1:
        raise SetupError(f"a step must have at least 1 token, not {step_tokens}")
    if cache_tokens is not None and cache_tokens < block_size:
        raise SetupError(f"--cache-tokens {cache_tokens} is less than one block of {block_size} tokens")
    if host_cache_tokens != 0 and host_cache_tokens < block_size:
        raise SetupError(f"--host-cache-tokens {host_cache_tokens} is less than one block of {block_size} tokens")


def fit_blocks(flag: str, tokens: int | None, room: Room, block_size: int, block_bytes: int) -> int:
    """The whole blocks in `tokens`, or by default in the room's share."""
    if tokens is None:
        if room.default_bytes < block_bytes:
            raise SetupError(f"the model leaves too little {room.name} for a cache; use a smaller model or dtype")
        return room.default_bytes // block_bytes
    blocks = tokens // block_size
    most_blocks = max(0, room.limit_bytes // block_bytes)
    if blocks > most_blocks:
        raise SetupError(
            f"{flag} {tokens} needs {blocks * block_bytes / 2**30:.1f} GiB, "
            f"but {room.name} has room for at most {most_blocks * block_size} tokens"
        )
    return blocks
