"""The job of `espalier benchmark episodes`: GRPO on chats in which an environment answers each reply."""

from pathlib import Path

OBSERVATIONS = (
    "Result 1 of 5: that is noted, and no error was found so far. Say in one sentence what has to be done next.",
    "Result 2 of 5: the step was accepted, but one detail is still missing. Name that detail, and nothing else.",
    "Result 3 of 5: the detail was added to the notes. Check your work so far, and say whether it is right.",
    "Result 4 of 5: the check has passed, with 3 remarks and 0 failures. Is there anything left to work out?",
    "Result 5 of 5: all steps are complete, and the notes are closed. Now give the final answer in one sentence.",
)
"""What the environment says after each turn but the last. These model-written texts are as long as a tool's result."""
TURNS = len(OBSERVATIONS) + 1
MAX_EPISODE_TOKENS = 4096
_SENTENCE_ENDS = ".", "?", "!", ":", "\n"


def write_brief_model(name: str, folder: Path) -> None:
    """Copy a model, and let its turns end with their first sentence. A small model would seldom end them itself."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

    AutoModelForCausalLM.from_pretrained(name, use_kernels=False).save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.save_pretrained(folder)
    ends = [tokenizer.encode(text, add_special_tokens=False)[-1] for text in _SENTENCE_ENDS]
    GenerationConfig(eos_token_id=[tokenizer.eos_token_id, *ends]).save_pretrained(folder)


class Observations:
    """An environment that answers each reply with the next of the `OBSERVATIONS`."""

    def reset(self, **row: object) -> None:
        self._remaining = iter(OBSERVATIONS)

    def step(self, message: object) -> str | None:
        return next(self._remaining, None)
