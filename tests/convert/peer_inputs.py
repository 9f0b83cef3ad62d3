"""The tiny models and rows of the jobs that the real peers run."""

import json
import random
from importlib.util import find_spec
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import processors

from tests.support import runs, seeing, sentences, tiny

# It marks the assistant's turns, which TRL needs to train them alone.
MARKED = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
    "<|im_end|>\n{% endgeneration %}{% else %}{{ m.content }}<|im_end|>\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# As Llama 3's does, it opens with the start token, and nothing follows the end of a turn.
CLOSED = "<s>" + tiny.CHATML.replace("<|im_end|>\n", "<|im_end|>")
_LLAMA3_TOKENS = {
    "bos_token": "<|begin_of_text|>",
    "eos_token": "<|eot_id|>",
    "additional_special_tokens": ["<|start_header_id|>", "<|end_header_id|>", "<|eom_id|>"],
}
_MERGES = [("y", "e"), ("ye", "s"), ("n", "o"), ("t", "h"), ("th", "e")]
_OPENAI_TAGS = {
    "role_tag": "role",
    "content_tag": "content",
    "user_tag": "user",
    "assistant_tag": "assistant",
    "system_tag": "system",
    "function_tag": "function_call",
    "observation_tag": "observation",
}


def write_inputs(folder):
    (folder / "data").mkdir(parents=True)
    _write_models(folder)
    _write_trl_rows(folder)
    _write_swift_rows(folder)
    _write_llama_factory_rows(folder)
    _write_image_inputs(folder)


def _tokenizer(template=MARKED, added=()):
    tokenizer = tiny.tokenizer(template, merges=_MERGES)
    tokenizer.add_tokens(list(added))
    return tokenizer


def _published(name):
    """A model's own chat template, as TRL installs it."""
    return (Path(find_spec("trl").origin).parent / f"chat_templates/{name}.jinja").read_text()


def _write_models(folder):
    tiny.save(folder / "chat", tokens=_tokenizer())
    tiny.save(folder / "teacher", seed=1, tokens=_tokenizer())
    tiny.save(folder / "closed", tokens=_tokenizer(CLOSED))
    tiny.save(folder / "thinker", "qwen3", tokens=_tokenizer(_published("qwen3"), ["<think>", "</think>"]))
    tiny.save(folder / "qwen", tokens=_tokenizer(_published("qwen2_5")))
    headed = _tokenizer(_published("llama3_1"))
    headed.add_special_tokens(_LLAMA3_TOKENS)
    tiny.save(folder / "llama3", tokens=headed, vocab_size=len(headed))
    tiny.save(folder / "experts", "mixtral", tokens=_tokenizer(), router_aux_loss_coef=0.05)
    ended = _tokenizer(added=["<|endoftext|>"])
    end = "<|endoftext|>", ended.convert_tokens_to_ids("<|endoftext|>")
    ended.backend_tokenizer.post_processor = processors.TemplateProcessing("$A <|endoftext|>", special_tokens=[end])
    tiny.save(folder / "embedder", "qwen3", tokens=ended)
    torch.manual_seed(0)
    _write_classifier(folder, "scorer", 1)
    tiny.save(folder / "valued", tokens=_tokenizer(), summary_dropout_prob=0.0)
    head = {"v_head.summary.weight": 0.2 * torch.randn(1, 32), "v_head.summary.bias": torch.zeros(1)}
    save_file(head, folder / "valued/value_head.safetensors")
    _write_classifier(folder, "sorter", 3)
    _write_classifier(folder, "thinking_sorter", 3, "thinker")
    _write_classifier(folder, "bert_sorter", 3, sentences.save(folder / "bert"))


def _write_classifier(folder, name, labels, base="chat"):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder / base, num_labels=labels)
    model.save_pretrained(folder / name)
    transformers.AutoTokenizer.from_pretrained(folder / base).save_pretrained(folder / name)


def _texts(count, seed=0):
    generator = random.Random(seed)
    return [f"{seed}.{index} " + " ".join(generator.choices(runs.WORDS, k=1 + index % 5)) for index in range(count)]


def _questions(count):
    """Chats of one exchange."""
    exchanges = zip(_texts(count), reversed(_texts(count, 1)), strict=True)
    return [{"messages": [runs.user(question), runs.assistant(answer)]} for question, answer in exchanges]


def _prompts(field, count):
    return [{field: row["messages"][:-1], "solution": "$2$"} for row in runs.chats(count)]


def _calls(call_role, result_role):
    """Chats in which the assistant calls a tool, and then answers."""
    text = {"type": "string", "description": "Where."}
    tool = {"name": "look", "description": "Looks.", "parameters": {"type": "object", "properties": {"at": text}}}
    return [
        {
            "tools": json.dumps([{"type": "function", "function": tool}]),
            "messages": [
                runs.user(question),
                {"role": call_role, "content": json.dumps({"name": "look", "arguments": {"at": question}})},
                {"role": result_role, "content": "north"},
                runs.assistant("the north"),
            ],
        }
        for question in _texts(4)
    ]


def _write_trl_rows(folder):
    sets = {
        "chats": runs.chats(8),
        "prompts": _prompts("prompt", 8),
        "four_prompts": _prompts("prompt", 4),
        "one_prompt": _prompts("prompt", 1),
        "answers": [{"prompt": row["prompt"], "completion": row["chosen"], "system": "No."} for row in runs.pairs(8)],
        "plain": [{"prompt": text, "completion": " the plan"} for text in _texts(8)],
        "texts": [{"text": text, "body": f"{text} north"} for text in _texts(8)],
        "pairs": runs.pairs(8),
        "judged": runs.judged(8),
        "two_judged": runs.judged(2),
    }
    for name, rows in sets.items():
        (folder / name).mkdir()
        runs.write_jsonl(folder / name / "train.jsonl", rows)


def _write_swift_rows(folder):
    def searches(speaker, negatives):
        return [
            {
                "messages": [runs.user(query)],
                "positive_messages": [[speaker(positive)]],
                "negative_messages": [[speaker(text)] for text in _texts(negatives(index), index + 2)],
            }
            for index, (query, positive) in enumerate(zip(_texts(16), _texts(16, 1), strict=True))
        ]

    pairs = [
        {"messages": row["prompt"] + row["chosen"], "rejected_response": row["rejected"][0]["content"]}
        for row in runs.pairs(16)
    ]
    sets = {
        "chats": runs.chats(16),
        "questions": _questions(16),
        "texts": [{"messages": [runs.assistant(text)]} for text in _texts(16)],
        "pairs": pairs,
        "prompts": _prompts("messages", 8),
        "one_prompt": _prompts("messages", 1),
        "calls": _calls("tool_call", "tool_response"),
        "short_pairs": [row | {"rejected_response": "the no"} for row in _questions(16)],
        "judged": [{"messages": row["prompt"] + row["completion"], "label": row["label"]} for row in runs.judged(16)],
        "searches": searches(runs.user, lambda index: 1 + index % 3),
        "scored": [
            {"messages": row["messages"], "positive_messages": row["positive_messages"], "label": index % 5 / 4}
            for index, row in enumerate(searches(runs.user, lambda index: 0))
        ],
        "classes": [{"messages": [runs.user(text)], "label": index % 3} for index, text in enumerate(_texts(16))],
        "tagged": [row | {"label": [[0], [1, 2], [0, 2]][index % 3]} for index, row in enumerate(_questions(16))],
        "rankings": searches(runs.assistant, lambda index: 1 + index % 3),
    }
    sets["two_judged"] = sets["judged"][:2]
    for name, rows in sets.items():
        runs.write_jsonl(folder / f"{name}.jsonl", rows)


def _write_llama_factory_rows(folder):
    dialogues = {"formatting": "sharegpt", "tags": _OPENAI_TAGS, "columns": {"messages": "messages"}}
    pairs = {"ranking": True, "columns": {"messages": "messages", "chosen": "chosen", "rejected": "rejected"}}
    judged = [{"messages": row["prompt"] + row["completion"], "good": row["label"]} for row in runs.judged(8)]
    tagged = {"columns": {"messages": "messages", "kto_tag": "good"}}
    offered = {"columns": {"messages": "messages", "tools": "tools"}}
    alpaca = [
        {"instruction": text, "input": "the rest", "output": text[::-1], "system": "No.", "history": [["a", "b"]]}
        for text in _texts(8)
    ]
    sets = {
        "chats": (runs.chats(8), dialogues),
        "questions": (_questions(8), dialogues),
        "calls": (_calls("function_call", "observation"), dialogues | offered),
        "alpaca": (alpaca, {}),
        "bare_alpaca": (alpaca, {"columns": {"prompt": "instruction", "response": "output"}}),
        "texts": ([{"body": text * 40} for text in _texts(8)], {"columns": {"prompt": "body"}}),
        "pairs": (
            [
                {"messages": row["prompt"], "chosen": row["chosen"][0], "rejected": row["rejected"][0]}
                for row in runs.pairs(8)
            ],
            dialogues | pairs,
        ),
        "judged": (judged, dialogues | tagged),
        "two_judged": (judged[:2], dialogues | tagged),
    }
    for name, (rows, _) in sets.items():
        runs.write_jsonl(folder / f"data/{name}.jsonl", rows)
    described = {name: {"file_name": f"{name}.jsonl", **info} for name, (_, info) in sets.items()}
    Path(folder, "data/dataset_info.json").write_text(json.dumps(described))


def _write_image_inputs(folder):
    """The pictures lie where each tool looks: TRL in the working folder, and the others in `data`."""
    seeing.save(folder / "idefics", "idefics3")
    seeing.save(folder / "qwen_vl", "qwen3_vl")
    shown = [[0], [1], [2, 0], [0]]
    rows = [
        {"images": [seeing.picture(number, (40 + 9 * number, 33)) for number in numbers], "text": text}
        for numbers, text in zip(shown, _texts(4), strict=True)
    ]
    rows = seeing.in_files(rows, folder / "data")
    yes, no = runs.assistant("the yes"), runs.assistant("the no north")
    prompts = [{"prompt": [runs.user(row["text"])], "images": [f"data/{one}" for one in row["images"]]} for row in rows]
    for name, answers in (("seen", {"completion": [yes]}), ("seen_pairs", {"chosen": [yes], "rejected": [no]})):
        (folder / name).mkdir()
        runs.write_jsonl(folder / name / "train.jsonl", [row | answers for row in prompts])
    (folder / "seen_chats").mkdir()
    chats = [{"messages": [*row["prompt"], yes], "images": row["images"]} for row in prompts]
    runs.write_jsonl(folder / "seen_chats/train.jsonl", chats)
    asked = [(runs.user(f"{row['text']} " + "<image>" * len(row["images"])), row["images"]) for row in rows]
    chats = [{"messages": [question, yes], "photos": images} for question, images in asked]
    runs.write_jsonl(folder / "data/seen.jsonl", chats)
    runs.write_jsonl(folder / "seen_pairs.jsonl", [row | {"rejected_response": no["content"]} for row in chats])
    pairs = [{"messages": [question], "chosen": yes, "rejected": no, "photos": images} for question, images in asked]
    runs.write_jsonl(folder / "data/seen_pairs.jsonl", pairs)
    described = json.loads((folder / "data/dataset_info.json").read_text())
    for name, like in (("seen", described["chats"]), ("seen_pairs", described["pairs"])):
        described[name] = like | {"file_name": f"{name}.jsonl", "columns": like["columns"] | {"images": "photos"}}
    (folder / "data/dataset_info.json").write_text(json.dumps(described))
