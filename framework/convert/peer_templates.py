"""The templates of ms-swift and LLaMA-Factory that have been compared with ours."""

import json
import re
from dataclasses import dataclass, replace

from framework.convert.job import LLAMA_FACTORY, SWIFT

EMPTY_REASONING = "<think>\n\n</think>\n\n"
_QWEN_SYSTEM = "You are Qwen, created by Alibaba Cloud. You are a helpful assistant."


@dataclass(frozen=True)
class Markup:
    """The text before a dialogue, and around the role and the content of each message."""

    start: str
    before_role: str
    after_role: str
    end: str

    def written(self, messages: list[dict[str, str]]) -> str:
        """Return a dialogue in this markup."""
        turns = (f"{self.before_role}{one['role']}{self.after_role}{one['content']}{self.end}" for one in messages)
        return self.start + "".join(turns)

    def chat_template(self, after_question: str | None = None) -> str:
        """Return a value of `preprocessor.chat_template` that writes this markup.

        With `after_question`, a dialogue without a last answer always gets the assistant's opening, and then that text.
        """
        if self == CHATML and after_question is None:
            return "chatml"
        start, before, after, end = map(json.dumps, (self.start, self.before_role, self.after_role, self.end))
        opening = json.dumps(f"{self.before_role}assistant{self.after_role}{after_question or ''}")
        condition = "add_generation_prompt" if after_question is None else "messages[-1].role != 'assistant'"
        turn = _expression(f"{before} + message.role + {after} + message.content + {end}")
        turns = "{% for message in messages %}" + turn + "{% endfor %}"
        return _expression(start) + turns + _expression(f"{opening} if {condition}")


def _expression(code: str) -> str:
    return "{{ " + code + " }}"


CHATML = Markup("", "<|im_start|>", "\n", "<|im_end|>\n")
_LLAMA3 = Markup("<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>\n\n", "<|eot_id|>")


@dataclass(frozen=True)
class PeerTemplate:
    """One of a peer's templates.

    Attributes:
        markup: How it writes messages.
        system: The system prompt of dialogues that have none.
        reasons: Whether it gives an answer without reasoning an empty block of it, as Qwen3's template does.
        has_qwens_tools: Whether it writes tools, calls and results as Qwen's own templates do.
    """

    markup: Markup
    system: str | None = None
    reasons: bool = False
    has_qwens_tools: bool = False


_QWEN = PeerTemplate(CHATML, has_qwens_tools=True)
_IN_BOTH = {"chatml": PeerTemplate(CHATML), "llama3": PeerTemplate(_LLAMA3), "qwen3": replace(_QWEN, reasons=True)}
TEMPLATES = {
    LLAMA_FACTORY: {**_IN_BOTH, "qwen": replace(_QWEN, system=_QWEN_SYSTEM), "qwen3_nothink": _QWEN},
    SWIFT: {
        **_IN_BOTH,
        "qwen": replace(_QWEN, system="You are a helpful assistant."),
        "qwen2_5": replace(_QWEN, system=_QWEN_SYSTEM),
        "qwen3_nothinking": _QWEN,
    },
}
# Rows with images need one of these. Each writes an image as `QWEN_IMAGE`.
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
_QWEN2_VL = PeerTemplate(CHATML, "You are a helpful assistant.")
IMAGE_TEMPLATES = {
    LLAMA_FACTORY: {"qwen2_vl": _QWEN2_VL, "qwen3_vl_nothink": PeerTemplate(CHATML)},
    SWIFT: {"qwen2_vl": _QWEN2_VL, "qwen2_5_vl": _QWEN2_VL, "qwen3_vl": PeerTemplate(CHATML)},
}
# These of ms-swift's types of model have one template.
_SWIFT_TYPES = {"bert": "dummy", "qwen3_emb": "qwen3_emb", "qwen3_reranker": "qwen3_reranker"}
# For other types, it chooses a template by the last part of the model's name. The first pattern that fits counts.
_SWIFT_CHOICES = {
    r"Qwen3-Embedding-[\d.]+B": "qwen3_emb",
    r"Qwen3-Reranker-[\d.]+B": "qwen3_reranker",
    r"Qwen3-[\d.]+B(-A\d+B)?-Instruct-2507(-\w+)?": "qwen3_nothinking",
    r"Qwen3-[\d.]+B(-A\d+B)?(-Base|-FP8|-AWQ)?": "qwen3",
    r"Qwen2\.5-(Coder-)?[\d.]+B(-Instruct)?(-AWQ|-GPTQ-Int\d)?": "qwen2_5",
    r"Qwen(1\.5|2)-[\d.]+B(-Instruct|-Chat)?(-AWQ|-GPTQ-Int\d)?": "qwen",
    r"Qwen2-VL-\d+B-Instruct(-AWQ|-GPTQ-Int\d)?": "qwen2_vl",
    r"Qwen2\.5-VL-\d+B-Instruct(-AWQ)?": "qwen2_5_vl",
    r"Qwen3-VL-\d+B(-A\d+B)?-Instruct(-FP8)?": "qwen3_vl",
    r"Meta-Llama-3-\d+B(-Instruct)?": "llama3",
}


def swifts_choice(model: str, model_type: str | None) -> str | None:
    """Return the name of the template that ms-swift takes for a model's id or folder, if it is known."""
    name = model.rstrip("/").rpartition("/")[2]
    fitting = (choice for pattern, choice in _SWIFT_CHOICES.items() if re.fullmatch(pattern, name, re.IGNORECASE))
    return _SWIFT_TYPES.get(model_type or "") or next(fitting, None)
