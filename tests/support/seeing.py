"""Tiny random models that see images, with their stock processors, and rows and oracles for them."""

import copy
import importlib
import json
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

from tests.support import families, tiny
from tests.support.runs import assistant, user

_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}MARK{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_QWEN = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "audio_token": "<|audio_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
_GEMMA = {
    "image_token": "<|image|>",
    "video_token": "<|video|>",
    "audio_token": "<|audio|>",
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
}
# Each family's tokens, which get the ids of `families.IMAGE` and the following, and what its template writes.
_TOKENS = {
    "idefics3": ({"a": "<image>", "b": "<fake_token_around_image>", "c": "<global-img>"}, "<image>"),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_vl"), (_QWEN, "<|vision_start|><|image_pad|><|vision_end|>")),
    "gemma3": (_GEMMA, "<|image>"),
    "gemma4": (_GEMMA, "<|image|>"),
    "mistral3": ({"a": "[IMG]", "b": "[IMG_BREAK]", "c": "[IMG_END]"}, "[IMG]"),
}
FAMILIES = [*_TOKENS, "gemma4_bidirectional"]
_SETTINGS = {
    **copy.deepcopy(families.MULTIMODAL),
    "idefics3": {
        "text_config": {**families.MULTIMODAL["mistral3"]["text_config"], "model_type": "llama"},
        "vision_config": families.MULTIMODAL["gemma3"]["vision_config"],
        "scale_factor": 2,
        "image_token_id": families.IMAGE,
        "pad_token_id": 0,
    },
}
_SETTINGS["gemma3"]["mm_tokens_per_image"] = 16  # That is more than the window of 7.
_SETTINGS["gemma4"]["vision_config"]["position_embedding_size"] = 256
_SETTINGS["mistral3"]["vision_config"]["image_size"] = 32
_SETTINGS["gemma4_bidirectional"] = copy.deepcopy(_SETTINGS["gemma4"])
_SETTINGS["gemma4_bidirectional"]["text_config"]["use_bidirectional_attention"] = "vision"
# It takes the options that the manual gives the real SmolVLM.
_SETTINGS["idefics3_smol"] = copy.deepcopy(_SETTINGS["idefics3"]) | {"scale_factor": 4}
_SETTINGS["idefics3_smol"]["vision_config"] = _SETTINGS["idefics3"]["vision_config"] | {"patch_size": 16}
SIZES = (32, 24), (32, 24), (16, 40)


def _type_of(family):
    return family.removesuffix("_bidirectional").removesuffix("_smol")


def tokenizer(family):
    tokens, mark = _TOKENS[_type_of(family)]
    core = tiny.tokenizer().backend_tokenizer
    core.add_special_tokens(list(tokens.values()))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="<|im_end|>",
        pad_token="<pad>",
        chat_template=_TEMPLATE.replace("MARK", mark),
        extra_special_tokens={name: token for name, token in tokens.items() if name.endswith("_token")},
    )


def processor(family, **options):
    """The family's stock processor, put together by hand and without its part for video, which needs torchvision."""
    own = tokenizer(family)
    parts = {"tokenizer": own, "chat_template": own.chat_template}
    if family.startswith("idefics3"):
        sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
        scaler = _scaler("Idefics3", **sizes | options)
        return transformers.Idefics3Processor(scaler, image_seq_len=4, **parts)
    if family.startswith("qwen"):
        scaler = _scaler("Qwen2VL", **{"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1024}} | options)
        return _without_video(transformers.Qwen3VLProcessor)(scaler, video_processor=None, **parts)
    if family == "gemma3":
        scaler = _scaler("Gemma3", size={"height": 16, "width": 16}, **options)
        return transformers.Gemma3Processor(scaler, image_seq_length=16, **parts)
    if family == "mistral3":
        scaler = _scaler("Pixtral", **{"size": {"longest_edge": 32}, "patch_size": 4} | options)
        return _pixtral_processor()(scaler, patch_size=4, spatial_merge_size=2, **parts)
    scaler = _scaler("Gemma4", patch_size=4, max_soft_tokens=70, **options)
    kind = _without_video(transformers.Gemma4Processor)
    return kind(transformers.Gemma4AudioFeatureExtractor(), scaler, video_processor=None, **parts)


def _scaler(name, **settings):
    return getattr(transformers, f"{name}ImageProcessor{'' if find_spec('torchvision') else 'Pil'}")(**settings)


def _without_video(kind):
    return type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})


def _pixtral_processor():
    folder = "transformers.models.pixtral"
    name = f"{folder}.image_processing_pixtral"
    if find_spec("torchvision"):
        return transformers.PixtralProcessor
    sys.modules[name] = importlib.import_module(f"{folder}.image_processing_pil_pixtral")
    try:
        return importlib.import_module(f"{folder}.processing_pixtral").PixtralProcessor
    finally:
        del sys.modules[name]


def model(family, seed=0):
    config = transformers.AutoConfig.for_model(_type_of(family), **copy.deepcopy(_SETTINGS[family]))
    config.get_text_config().vocab_size += 3  # The processors add a few tokens.
    if family.startswith("gemma4"):
        config.get_text_config().vocab_size_per_layer_input += 3
    torch.manual_seed(seed)
    built = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for name, parameter in built.named_parameters():
            parameter.add_(0.15 * torch.randn_like(parameter))
            if name.endswith("A_log"):
                parameter.uniform_(-4, -1)
    return built.eval()


def save(folder, family, seed=0, dtype=torch.float32):
    """Write the model in the form of older repositories, with a file for each part of its processor."""
    model(family, seed).to(dtype).save_pretrained(folder)
    whole = processor(family)
    whole.tokenizer.save_pretrained(folder)
    whole.image_processor.save_pretrained(folder)
    own = {name: getattr(whole, name) for name in ("image_seq_len", "image_seq_length") if hasattr(whole, name)}
    if family == "mistral3":
        own = {"patch_size": 4, "spatial_merge_size": 2}
    own["processor_class"] = type(whole).__name__
    Path(folder, "processor_config.json").write_text(json.dumps(own))
    return str(folder)


def load(folder, auto_class=transformers.AutoModelForImageTextToText):
    return auto_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def picture(number, size=None):
    width, height = size or SIZES[number % len(SIZES)]
    return Image.fromarray(np.random.RandomState(number).randint(0, 256, (height, width, 3), np.uint8))


def questions():
    """Prompts with their images. The first two differ in their images alone, and the first and third share theirs."""
    kind = {"role": "system", "content": "Be kind."}
    return [
        ([kind, user("<image>What is it?")], [0]),
        ([kind, user("<image>What is it?")], [1]),
        ([kind, user("<image>And where?")], [0]),
        ([user("Compare <image> with <image>.")], [2, 0]),
        ([kind, user("No picture here.")], []),
        ([user("<image>This?"), assistant("a list"), user("And <image>")], [1, 2]),
    ]


def chats():
    return [
        {"messages": [*prompt, assistant(f"the {index % 2 * 'other '}plan")], "images": list(map(picture, numbers))}
        for index, (prompt, numbers) in enumerate(questions())
    ]


def pairs():
    answers = {"chosen": [assistant("the yes")], "rejected": [assistant("the no north")]}
    return [{"prompt": prompt, **answers, "images": list(map(picture, numbers))} for prompt, numbers in questions()]


def judged():
    return [
        {
            "prompt": row["messages"][:-1],
            "completion": row["messages"][-1:],
            "label": index != 1,
            "images": row["images"],
        }
        for index, row in enumerate(chats())
    ]


def prompts():
    return [{"prompt": prompt, "images": list(map(picture, numbers))} for prompt, numbers in questions()]


ROWS = {"sft": chats, "dpo": pairs, "kto": judged, "grpo": prompts}


def in_files(rows, folder):
    """The rows with paths from `folder` in place of their images."""
    Path(folder, "pictures").mkdir(parents=True, exist_ok=True)

    def path(image, row, number):
        image.save(Path(folder, name := f"pictures/{row}-{number}.png"))
        return name

    return [
        {**row, "images": [path(image, index, number) for number, image in enumerate(row["images"])]}
        for index, row in enumerate(rows)
    ]


def inputs(stock, messages, images, add_generation_prompt=False):
    """What plain transformers gives the model. Each `<image>` becomes a part, and the processor does the rest."""
    remaining = iter(images)
    with_parts = []
    for message in messages:
        first, *rest = message["content"].split("<image>")
        parts = [{"type": "text", "text": first}]
        for text in rest:
            parts += [{"type": "image", "image": next(remaining)}, {"type": "text", "text": text}]
        with_parts.append({"role": message["role"], "content": parts})
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return stock.apply_chat_template(with_parts, add_generation_prompt=add_generation_prompt, **options)


def last_turn_logps(plain, stock, messages, images):
    start = inputs(stock, messages[:-1], images, add_generation_prompt=True)["input_ids"].shape[1]
    whole = inputs(stock, messages, images)
    logits = plain(**whole, use_cache=False).logits[0, start - 1 : -1]
    return -F.cross_entropy(logits, whole["input_ids"][0, start:], reduction="none")


def sft_loss(plain, stock, rows):
    turns = [
        (row["messages"][: index + 1], row["images"])
        for row in rows
        for index, message in enumerate(row["messages"])
        if message["role"] == "assistant"
    ]
    return -torch.cat([last_turn_logps(plain, stock, *turn) for turn in turns]).mean()


def pair_logps(plain, stock, rows):
    sums = [
        last_turn_logps(plain, stock, row["prompt"] + row[side], row["images"]).double().sum()
        for row in rows
        for side in ("chosen", "rejected")
    ]
    return torch.stack(sums).view(-1, 2)


def greedy(plain, stock, messages, images, tokens, **settings):
    given = inputs(stock, messages, images, add_generation_prompt=True)
    stops = {"eos_token_id": [2, stock.tokenizer.eos_token_id], "suppress_tokens": [families.IMAGE]}
    generated = plain.generate(**given, max_new_tokens=tokens, do_sample=False, **stops, **settings)
    return stock.tokenizer.decode(generated[0, given["input_ids"].shape[1] :], skip_special_tokens=True)
