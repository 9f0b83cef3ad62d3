"""The tokenizer of the trials, in which a token is a byte."""

from collections.abc import Mapping, Sequence

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from model_sweep.sizes import VOCABULARY

_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}MARK{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}</s>{% endfor %}{% if add_generation_prompt %}<s>a:{% endif %}"
)


def byte_tokenizer(named: Mapping[str, str] | None = None, others: Sequence[str] = ()) -> PreTrainedTokenizerFast:
    """Return it, with any further special tokens after the ids that a shrunken config uses."""
    special = ["<pad>", "<s>", "</s>"]
    tokens = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    further = [*(named or {}).values(), *others]
    if further:
        tokens += [f"unused{number}" for number in range(len(tokens), VOCABULARY)]
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(special + further)
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=_TEMPLATE,
        extra_special_tokens=dict(named or {}),
    )
