"""Converts how a peer writes a dialogue, and which of its tokens are trained.

TRL uses the model's chat template, as we do. ms-swift and LLaMA-Factory have templates of their own.
"""

from functools import partial

from framework.convert.job import LLAMA_FACTORY, ONLINE_KINDS, SWIFT, TEXT_KINDS, TRL, Job
from framework.convert.launch import find_beside
from framework.convert.model_files import ModelFiles
from framework.convert.odd_rows import check_odd_rows
from framework.convert.peer_templates import (
    CHATML,
    EMPTY_REASONING,
    IMAGE_TEMPLATES,
    QWEN_IMAGE,
    TEMPLATES,
    PeerTemplate,
    swifts_choice,
)
from framework.core.files import open_text

_PROBE_ROLES = "system", "user", "assistant", "user", "assistant"
_COMPARE = "Compare the tokens that it prints with those of `espalier preview`"


def convert_template(job: Job) -> None:
    """Set the chat template, its options, the system prompt and `preprocessor.train_turns`."""
    check_odd_rows(job)
    if job.peer == TRL:
        _convert_trl(job)
        return
    name = _template_name(job)
    if job.kind == "pt":
        job.take("loss_scale")
        return
    if job.kind in TEXT_KINDS and job.kind != "seq_cls":
        job.take("loss_scale")
        if not _has_same_texts(job, name):
            job.leave("template", f"ms-swift's way to write and pool this model's texts is not known here. {_COMPARE}")
        return
    _convert_trained_turns(job)
    job.take("enable_thinking")
    template = (IMAGE_TEMPLATES if job.images.count else TEMPLATES)[job.peer].get(name or "")
    system = _given_system_prompt(job)
    job.put("preprocessor.system_prompt", (template.system if template and system is None else system) or None)
    if job.images.count:
        _check_image_template(job, template)
    elif job.kind == "seq_cls":
        _convert_classified_text(job, name, template)
    elif template is not None:
        _convert_markup(job, template)
    elif name is not None or job.peer == SWIFT:
        job.put("preprocessor.chat_template_kwargs.enable_thinking", job.given.get("enable_thinking"))
        job.leave("template", f"the model's own chat template is used, and {job.peer}'s may differ. {_COMPARE}")
    else:
        _check_parsed_template(job)


def _template_name(job: Job) -> str | None:
    name = job.take("template")
    if name is None and job.peer == SWIFT:
        name = swifts_choice(str(job.take("model")), job.take("model_type"))
        job.defaults["template"] = name
    return name


def _has_same_texts(job: Job, name: str | None) -> bool:
    """Return whether a model that embeds or reranks is given the tokens that ms-swift's template `name` gives it."""
    if (job.kind, name) == ("embedding", "qwen3_emb"):
        tokens = job.from_model(lambda files: files.tokenizer.tokenize("a", add_special_tokens=True))
        return tokens in (None, ["a", "<|endoftext|>"])
    if (job.kind, name) == ("generative_reranker", "qwen3_reranker"):
        own = job.from_model(lambda files: str(files.tokenizer.chat_template))
        return own is None or "<Document>:" in own or _writes(job, TEMPLATES[SWIFT]["qwen3"])
    return False


def _convert_classified_text(job: Job, name: str | None, template: PeerTemplate | None) -> None:
    """ms-swift ends a question that it classifies with the opening of an answer, which a model's own template omits."""
    if template is None:
        is_one_text = job.rows.roles <= {"user"} and not job.config.safe_get("preprocessor.system_prompt")
        if name != "dummy" or not is_one_text or job.from_model(lambda files: files.tokenizer.chat_template):
            job.leave("template", f"ms-swift's way to write this model's texts is not known here. {_COMPARE}")
        return
    closes_reasoning = template.reasons and not job.take("enable_thinking")
    job.put("preprocessor.chat_template", template.markup.chat_template(EMPTY_REASONING if closes_reasoning else ""))
    if job.rows.has_tools or (template.reasons and "assistant" in job.rows.roles):
        job.leave("template", f"ms-swift writes tools and reasoning in a form of its own. {_COMPARE}")


def _given_system_prompt(job: Job) -> str | None:
    text = job.take("system", "default_system")
    if text is None or job.peer != SWIFT:
        return None if text is None else str(text)
    if not str(text).endswith(".txt"):
        return str(text).replace("\\n", "\n")
    if not (path := find_beside(job.path, text)).is_file():
        job.leave("system", "there is no such file. Put its text in preprocessor.system_prompt")
        return None
    with open_text(path) as file:
        return file.read()


def _convert_trained_turns(job: Job) -> None:
    """Rows for other kinds of job have one trained answer here."""
    is_imitation = job.kind in ("sft", "gkd")
    if job.peer == LLAMA_FACTORY:
        turns = "whole" if job.take("train_on_prompt") else "last" if job.take("mask_history") else None
        job.put("preprocessor.train_turns", turns if is_imitation else None)
        return
    scale = str(job.take("loss_scale") or "last_round").removesuffix("+ignore_empty_think")
    if scale == "default" and not is_imitation and job.kind != "seq_cls" and job.rows.has_history:
        job.leave("loss_scale", "it counts every answer of a dialogue, and here only the last one counts")
    elif scale == "last_round" and is_imitation and job.rows.has_tools:
        job.leave("loss_scale", "it trains all turns after the last question, and here only the last one is trained")
    elif scale not in ("default", "last_round") and (scale, job.kind) != ("all", "sft"):
        job.leave("loss_scale", "give the messages weights of their own")
    if is_imitation:
        job.put("preprocessor.train_turns", {"last_round": "last", "all": "whole"}.get(scale))


def _probe(roles: tuple[str, ...]) -> list[dict[str, str]]:
    return [{"role": role, "content": f"Text {number}."} for number, role in enumerate(roles)]


def _probed_roles(job: Job) -> list[tuple[str, ...]]:
    has_system = job.config.safe_get("preprocessor.system_prompt") is not None
    return [_PROBE_ROLES] if has_system else [_PROBE_ROLES, _PROBE_ROLES[1:]]


def _writes(job: Job, template: PeerTemplate) -> bool:
    """Return whether the model's own chat template writes what the peer's does."""
    for roles in _probed_roles(job):
        *earlier, last = messages = _probe(roles)
        answer = last | {"content": (EMPTY_REASONING if template.reasons else "") + last["content"]}
        written = job.from_model(partial(ModelFiles.rendered, messages=messages))
        if written != template.markup.written([*earlier, answer]):
            return False
    return True


def _convert_markup(job: Job, template: PeerTemplate) -> None:
    """The model keeps its own chat template if that writes the same."""
    if job.from_model(lambda files: files.tokenizer) is None:
        return
    is_own = _writes(job, template)
    if not is_own and template.reasons:
        job.leave("template", f"the model's own chat template is used, and it is not Qwen3's. {_COMPARE}")
    elif not is_own:
        job.put("preprocessor.chat_template", template.markup.chat_template())
    elif template.reasons:
        _convert_reasoning(job)
    if job.rows.has_tools and not (is_own and template.has_qwens_tools and job.from_model(_has_qwens_tools)):
        job.leave("template", f"{job.peer} writes tools and calls in a form of its own. {_COMPARE}")
    if job.kind == "gkd" and not is_own:
        job.leave("template", "the teacher reads its own chat template here, and in ms-swift the student's")


def _check_image_template(job: Job, template: PeerTemplate | None) -> None:
    """Only the model's own chat template places images, so it must write what the peer's does."""
    job.put("preprocessor.chat_template_kwargs.enable_thinking", job.given.get("enable_thinking"))
    is_plain = job.kind != "seq_cls" and not (job.rows.has_tools or job.rows.with_reasoning)
    if template is None or not (is_plain and _writes_images(job, template)):
        job.leave("template", f"the model's own chat template is used, and {job.peer}'s may differ. {_COMPARE}")


def _writes_images(job: Job, template: PeerTemplate) -> bool:
    for roles in _probed_roles(job):
        *earlier, question, answer = _probe(roles)
        shown = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question["content"]}]}
        written = job.from_model(partial(ModelFiles.rendered, messages=[*earlier, shown, answer], for_images=True))
        expected = question | {"content": QWEN_IMAGE + question["content"]}
        if written != template.markup.written([*earlier, expected, answer]):
            return False
    return True


def _has_qwens_tools(files: ModelFiles) -> bool:
    return all(text in str(files.tokenizer.chat_template) for text in ("<tools></tools> XML tags", "<tool_response>"))


def _convert_reasoning(job: Job) -> None:
    """With `enable_thinking` off, the empty block belongs to the prompt, and so is not trained."""
    thinks = job.take("enable_thinking")
    if job.kind in ONLINE_KINDS:
        job.put("preprocessor.chat_template_kwargs.enable_thinking", bool(thinks))  # ms-swift's default is not to.
        return
    trains_empty_block = thinks if job.peer == LLAMA_FACTORY else job.take("disable_ignore_empty_think")
    if not trains_empty_block and not job.rows.with_reasoning:
        job.put("preprocessor.chat_template_kwargs.enable_thinking", False)
    elif not trains_empty_block and job.peer == LLAMA_FACTORY:
        job.leave("enable_thinking", "the rows' reasoning is trained here. Remove it from the rows")
    elif not trains_empty_block and job.rows.with_reasoning < job.rows.count:
        job.leave(
            "template",
            "ms-swift does not train an empty block of reasoning. Give the rows without reasoning "
            '"chat_template_kwargs": {"enable_thinking": false}',
        )
    trains_all_turns = job.kind in ("sft", "gkd") and job.config.safe_get("preprocessor.train_turns") != "last"
    if job.rows.has_history and trains_all_turns:
        job.leave("template", f"{job.peer} keeps a block of reasoning in earlier turns, and Qwen3's template does not")


def _check_parsed_template(job: Job) -> None:
    """Given no template, LLaMA-Factory derives one from the model's, which is only known to be right for ChatML."""
    if job.rows.has_tools or not _writes(job, PeerTemplate(CHATML)):
        job.leave("template", f"LLaMA-Factory derives a template from the model's, which may differ. {_COMPARE}")


def _convert_trl(job: Job) -> None:
    job.carry("chat_template_path")
    job.put("preprocessor.chat_template_kwargs", job.take("chat_template_kwargs") or None)
    only_answers = job.take("assistant_only_loss")
    only_completions = job.take("completion_only_loss")
    has_prompts = "prompt" in job.rows.columns
    is_plain = not job.rows.has_messages and bool({"prompt", "chosen"} & job.rows.columns)
    if is_plain and job.from_model(lambda files: files.tokenizer.chat_template):
        job.leave(
            job.data_setting,
            "TRL gives plain texts no chat template, and here they get the model's. To keep them plain, write SFT's "
            "rows as segments",
        )
    if job.kind == "gkd":
        job.put("preprocessor.train_turns", "last")
    elif job.kind == "sft" and (only_completions is False or not has_prompts):
        if not only_answers and (has_prompts or job.rows.has_messages):
            job.put("preprocessor.train_turns", "whole")
        elif has_prompts and job.rows.has_history:
            job.leave("completion_only_loss", "the assistant's turns in a prompt are not trained here")
    elif job.kind in ("cpo", "simpo", "orpo") and job.rows.has_messages and job.from_model(_lacks_outer_tokens):
        job.leave("trainer", "TRL adds a start or an end token to what this model's chat template writes")


def _lacks_outer_tokens(files: ModelFiles) -> bool:
    text = files.rendered(_probe(_PROBE_ROLES[1:3])) or ""
    return not (text.startswith(files.tokenizer.bos_token or "") and text.endswith(files.tokenizer.eos_token or ""))
