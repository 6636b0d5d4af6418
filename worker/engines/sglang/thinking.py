"""The template variables that SGLang makes of a request's thinking and reasoning settings."""

from typing import TYPE_CHECKING, Any

from ...net.fields import optional
from ...rendering.model_folder import ModelFolder

if TYPE_CHECKING:
    from ...rendering.template import ChatTemplate

MINIMAX_M3 = "minimax_m3_vl"
_MINIMAX_M3_EFFORTS = ("low", "medium", "high", "xhigh", "max")


def thinking_variables(body: dict[str, Any]) -> dict[str, Any]:
    """Three fields can ask for thinking: `thinking` outranks `reasoning`, which outranks `reasoning_effort`."""
    reasoning = optional(body, "reasoning", dict) or {}
    thinking = optional(body, "thinking", dict)
    efforts = [(thinking or {}).get("effort"), reasoning.get("effort"), reasoning.get("reasoning_effort")]
    effort = next((effort for effort in efforts if effort is not None), body.get("reasoning_effort"))
    effort = "none" if effort == "off" else effort
    variables = {} if effort is None else {"reasoning_effort": effort}
    if thinking is not None and thinking.get("type") is not None:
        enabled = thinking["type"] != "disabled"
    elif effort is not None:
        enabled = effort != "none"
    elif thinking is not None or reasoning.get("enabled", reasoning.get("enable")):
        enabled = True
    else:
        return variables
    return variables | {"thinking": enabled, "enable_thinking": enabled}


def has_own_switch(folder: ModelFolder, template: "ChatTemplate | None") -> bool:
    """Whether /v1/messages switches this model's thinking by other means than `thinking` or `enable_thinking`."""
    is_mistral = template is not None and template.mentions("reasoning_effort") and template.mentions("[THINK]")
    return is_mistral or folder.model_type == MINIMAX_M3


def with_model_efforts(
    variables: dict[str, Any], body: dict[str, Any], folder: ModelFolder, template: "ChatTemplate"
) -> dict[str, Any]:
    """Nemotron 3 Super and MiniMax M3 have switches of their own."""
    is_nemotron_super = template.mentions("low_effort") and template.mentions("truncate_history_thinking")
    if is_nemotron_super and variables.get("reasoning_effort") == "low":
        return {"low_effort": True} | variables
    if folder.model_type != MINIMAX_M3:
        return variables
    if (thinking := optional(body, "thinking", dict)) is not None:
        variables = {"thinking_mode": thinking.get("type")} | variables
    if variables.get("thinking_mode") != "disabled" and variables.get("reasoning_effort") in _MINIMAX_M3_EFFORTS:
        return variables
    return {name: value for name, value in variables.items() if name != "reasoning_effort"}
