"""SmolLM2's tokenizer with other models' tags among its added tokens, and a template that reasons as Qwen3's does."""

import json
import shutil

TEMPLATE = """\
{% if tools %}<|im_start|>system
{{ tools | tojson }}<|im_end|>
{% endif %}
{% for turn in messages %}<|im_start|>{{ turn.role }}
{% if turn.reasoning_content %}<think>
{{ turn.reasoning_content }}
</think>

{% endif %}{{ turn.content or "" }}{% for call in turn.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
{% if enable_thinking is false %}<think>

</think>

{% endif %}"""


def write_tagged(smollm2, folder, tags, special=True):
    folder.mkdir(exist_ok=True)
    definition = json.loads((smollm2 / "tokenizer.json").read_text())
    for added, tag in zip(definition["added_tokens"][3:], tags, strict=False):
        definition["model"]["vocab"][tag] = definition["model"]["vocab"].pop(added["content"])
        added |= {"content": tag, "special": special}
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    config = {"chat_template": TEMPLATE, "eos_token": "<|im_end|>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    shutil.copy(smollm2 / "config.json", folder)
    return folder
