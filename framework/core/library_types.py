"""Names for the types of transformers and peft, which take seconds to import and so are not imported for them."""

from typing import TYPE_CHECKING, Union

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

# Unlike a bare string, a `Union` of one can be joined with `| None` at run time.
BaseModel = Union["PreTrainedModel"]  # A transformers model, without peft's wrapper.
Model = Union["PreTrainedModel", "PeftModel"]  # A transformers model, or a peft model around one.
ModelConfig = Union["PretrainedConfig"]
Tokenizer = Union["PreTrainedTokenizerBase"]
