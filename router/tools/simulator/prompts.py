"""Prompts that share exactly what a trace's requests share: a block's id decides its words."""

import hashlib

from .trace import TraceRequest

# One for each value of a byte. After a space, each is a single token in the usual tokenizers.
WORDS = """
action age air area arm art ask baby back black blue body book boy bring build buy call car care case center change
child city class close cloud college come company control cost country couple court create cut data day doctor door
early effect effort end engine event eye face fact fall family father feel field figure film find follow foot force
form friend game garden girl give good great green ground group grow hair hand head health heart help high history
hold home hour house idea image island issue request keep kind know land large late law lead leader learn leave letter
level life light line live long look lot love low make man market matter member mind minute model moment money month
morning mother move movie music name nation need new news night north number offer office oil old open paper parent
part party people person phone picture piece place plan planet play player point police policy power price problem
process product program project rate reach read reason record red report result right river road role room run school
season see send sense serve service short show side silver site small society son song source space speak spend spring
stand star start state stay step stop story street student study summer system table take talk tax teacher team tell
test thing think time town tree truth try turn type use value view voice wait walk wall want war watch water way week
white wife win window winter woman word work world write year young
""".split()
FIRST_TOKEN_ID = 1000  # past the special tokens of the usual vocabularies

_SPACED_WORDS = [f" {word}" for word in WORDS]


class Prompts:
    """Makes the text or the token ids of a trace's requests. Prompts of different seeds share nothing."""

    def __init__(self, block_size: int, seed: int) -> None:
        self._block_size = block_size
        self._seed = seed

    def text(self, request: TraceRequest, index: int) -> str:
        return "".join([_SPACED_WORDS[choice] for choice in self._choices(request, index)])

    def token_ids(self, request: TraceRequest, index: int) -> list[int]:
        return [FIRST_TOKEN_ID + choice for choice in self._choices(request, index)]

    def _choices(self, request: TraceRequest, index: int) -> bytes:
        """A byte for each token. The partial last block is the request's own."""
        parts = [(f"block {block}", self._block_size) for block in request.blocks]
        parts.append((f"request {index}", request.prompt_tokens % self._block_size))
        return b"".join(hashlib.shake_128(f"{self._seed} {name}".encode()).digest(tokens) for name, tokens in parts)
