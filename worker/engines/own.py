"""warmroute's own worker."""

from ..protocol.feed import OWN_ENGINE
from ..rendering.chat import MESSAGES, RESPONSES, ChatModel
from ..rendering.rules import ChatRules
from .profile import Body, EngineProfile
from .transfers import PEER_COPY
from .vllm.from_messages import chat_of_messages
from .vllm.from_responses import chat_of_response


class OwnRules(ChatRules):
    """Messages and Responses become the chats that vLLM makes of them, so a mixed fleet shares their blocks."""

    def convert(self, path: str, body: Body, model: ChatModel | None) -> Body:
        if path == RESPONSES:
            return chat_of_response(body)
        if path != MESSAGES:
            return super().convert(path, body, model)
        chat = chat_of_messages(body, keeps_late_system=False, least_effort="none")
        last = chat["messages"][-1] if chat["messages"] else {}
        is_unfinished = last.get("role") == "assistant" and bool(last["content"]) and not last.get("tool_calls")
        return chat | {"add_generation_prompt": not is_unfinished, "continue_final_message": is_unfinished}


OWN = EngineProfile(
    name=OWN_ENGINE,
    title="warmroute",
    chat=OwnRules(),
    transfer=PEER_COPY,
    publishes_feed=True,
    holds_pins=True,
    counts_in_header=True,
    takes_stream_usage=True,
    opens_after_prefill=True,
    obeys_salt=True,
)
