"""Sparse, compressed and chunked attention on the tree, on sequences that are longer than its budget."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import framework
from framework.core import ConfigError, TrainingError
from framework.models import decoder_layers, pack_language_model
from framework.models.forward import compile as compiled_layers
from framework.models.forward.packed import PackingPlan
from framework.models.patches.sparse import find_attention, find_indexers
from framework.ops import AttentionOptions, TokenTree, tree_attention
from framework.ops.attention_reference import reference_attention
from tests.models.test_scorer import CPU, batch, plain
from tests.support import oracle, sparse, tiny
from tests.support.runs import assert_step_matches, chats, logged, pairs, read_log, user

draw = np.random.RandomState(0).randint
SYSTEM, QUESTION, OTHER, ANSWER = (draw(3, 260, length).tolist() for length in (13, 37, 30, 25))
# No branch begins where a group of four keys does.
SEQUENCES = [
    SYSTEM + QUESTION + ANSWER,
    SYSTEM + QUESTION + ANSWER[:7] + OTHER[:20],
    SYSTEM + QUESTION + OTHER[:9],
    SYSTEM + OTHER + QUESTION,
    SYSTEM + OTHER + ANSWER[:2],
    ANSWER[:5],
]
UNFOLDS = {
    "deepseek_v32": "indexer",
    "qwen4_moe_text": "indexer",
    "glm_moe_dsa": "indexer",
    "deepseek_v4": "attention",
    "llama4_text": "attention",
    "minimax_m3_vl_text": "attention",  # Its indexer returns blocks, and only under the name of a stock attention.
}


def with_gradients(values, model):
    weights = torch.linspace(-1, 2, len(values))
    return values.detach(), oracle.gradients((values * weights).sum(), model)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", UNFOLDS)
def test_the_tree_gives_each_sequence_what_it_gets_alone(model_type):
    stock = sparse.model(model_type)
    packed = pack_language_model(copy.deepcopy(stock), CPU, 100)
    assert (packed.packing, packed.plan.unfolds) == ("tree", UNFOLDS[model_type])
    with sparse.stock_ties(stock):
        expected = with_gradients(plain(stock, *SEQUENCES), stock)
    actual = with_gradients(packed(batch(*SEQUENCES)), packed.model)
    torch.testing.assert_close(actual[0], expected[0], rtol=1e-4, atol=1e-4)
    oracle.assert_tensors_match(actual[1], expected[1])


@pytest.mark.slow
def test_equal_scores_select_the_same_keys_in_any_batch():
    model = sparse.model("deepseek_v32")
    for indexer in find_indexers(model):
        indexer.weights_proj.weight.data.zero_()
    packed = pack_language_model(model, CPU, 100)
    alone = torch.cat([packed.with_plan(PackingPlan("single"))(batch(sequence)) for sequence in SEQUENCES])
    for plan in (packed.plan, PackingPlan("padded")):
        torch.testing.assert_close(packed.with_plan(plan)(batch(*SEQUENCES)), alone)


@pytest.mark.slow
def test_only_the_indexer_meets_a_shared_token_again_and_never_more_at_once_than_the_tree_has():
    packed = pack_language_model(sparse.model("deepseek_v32"), CPU, 100)
    attention = find_attention(packed.model)[0]
    seen = {attention.q_a_proj: [], attention.indexer.wk: []}
    for module in seen:
        module.register_forward_pre_hook(lambda module, inputs: seen[module].append(inputs[0].shape[:2].numel()))
    packed(batch(*SEQUENCES))
    size = len(TokenTree([np.array(sequence[:-1], np.int32) for sequence in SEQUENCES]))
    assert seen[attention.q_a_proj] == [size]
    assert max(seen[attention.indexer.wk]) <= size < sum(seen[attention.indexer.wk])


@pytest.mark.slow
def test_the_start_up_check_sees_a_selection_that_the_tree_gets_wrong(monkeypatch):
    """Within the real budget, the check's short sequences would attend to everything, whatever is selected."""
    from framework.models.patches import attention
    from framework.models.patches import sparse as patches

    monkeypatch.setattr(patches, "selection_mask", lambda selected: attention.selection_mask(None))
    monkeypatch.setattr(attention, "_UNSUPPORTED_ARGUMENTS", ())
    model = sparse.model("deepseek_v32")
    for indexer in find_indexers(model):
        indexer.index_topk = 64
    assert pack_language_model(model, CPU, 100).plan.unfolds == "attention"


@pytest.mark.slow
def test_a_layer_that_is_recomputed_without_its_tree_is_refused():
    packed = pack_language_model(sparse.model("deepseek_v32"), CPU, 100)
    layer = decoder_layers(packed.model)[0]
    own = layer.forward
    layer.forward = lambda *args, **kwargs: torch.utils.checkpoint.checkpoint(own, *args, use_reentrant=False, **kwargs)
    with pytest.raises(TrainingError, match="recomputed without its token tree"):
        packed(batch(*SEQUENCES)).sum().backward()


@pytest.mark.parametrize("sinks", [None, torch.tensor([0.5, -1.0, 2.0, 0.0])])
def test_attention_to_selected_keys_follows_its_definition(sinks):
    tree = TokenTree([np.array(sequence * 3, np.int32) for sequence in (*SEQUENCES, OTHER[:5])])
    torch.manual_seed(0)
    inputs = [torch.randn(len(tree), heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    scores = torch.rand(len(tree), len(tree)).masked_fill(
        torch.arange(len(tree)) > torch.tensor(tree.positions)[:, None], -1
    )
    top = scores.topk(6)
    options = AttentionOptions(0.3, sinks=sinks, selected=top.indices.masked_fill(top.values < 0, -1))
    outputs = [attend(*inputs, tree, options) for attend in (tree_attention, reference_attention)]
    torch.testing.assert_close(*([output, *torch.autograd.grad(output.sin().sum(), inputs)] for output in outputs))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["deepseek_v32", "llama4_text"])
def test_a_compiled_and_recomputed_run_takes_plain_transformers_step(model_type, make, monkeypatch):
    torch._dynamo.reset()
    monkeypatch.setattr(compiled_layers, "BACKEND", counter := CompileCounterWithBackend("aot_eager"))
    folder = sparse.save("model", model_type)
    options = {"train.compile": True, "train.activation_checkpointing": True, "train.optimizer.options.grad_clip": None}
    trainer = make("dpo", pairs(4), {"model.name_or_path": folder, "train.dataloader.max_tokens": 100, **options})
    stock = oracle.load(folder)
    with sparse.stock_ties(stock):
        loss = oracle.dpo_loss(stock, oracle.load(folder), tiny.tokenizer(), pairs(4))
    assert_step_matches(trainer, (loss.item(), oracle.gradients(loss, stock)))
    assert read_log(trainer.work_dir, "start")[-1]["compile"]
    assert 0 < counter.frame_count <= 4  # For the norms, and each kind of MLP, whatever the lengths.


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["deepseek_v32", "qwen4_text", "minimax_m3_vl_text"])
def test_a_batch_of_prompts_gets_the_answers_of_each_alone(model_type):
    folder = sparse.save("model", model_type)
    stock, tokenizer = oracle.load(folder), tiny.tokenizer()
    questions = [[user("the plan is north " * count)] for count in (1, 9, 4)]
    answers = framework.pipeline("chat", folder)([{"messages": chat} for chat in questions], max_new_tokens=8)
    for chat, answer in zip(questions, answers, strict=True):
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        with sparse.stock_ties(stock):
            tokens = stock.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert answer["message"]["content"] == tokenizer.decode(tokens, skip_special_tokens=True)


@pytest.mark.slow
@pytest.mark.parametrize("quantization", [None, "nf4"])
def test_default_lora_trains_a_model_with_a_grouped_projection(quantization, make):
    options = {"model.lora": {}, "model.quantization": quantization, "train.export.merge_into": "quantized"}
    options |= {"model.name_or_path": sparse.save("model", "deepseek_v4"), "train.optimizer.lr": 0.02}
    (trainer := make("sft", chats(4), options, eval_dataset=chats(4))).train()
    exported = oracle.load(Path(trainer.work_dir, "output"))
    loss = oracle.sft_loss(exported, tiny.tokenizer(), chats(4)).item()
    assert loss == pytest.approx(logged(trainer, "loss", "eval")[-1], rel=1e-4)
    assert loss < logged(trainer, "loss")[0]


@pytest.mark.slow
def test_an_adapter_on_the_indexers_alone_is_refused(make):
    options = {"model.name_or_path": sparse.save("model", "deepseek_v32"), "model.lora.target_modules": ["wq_b"]}
    with pytest.raises(ConfigError, match="only its indexers would be trained"):
        make("sft", chats(2), options).train()
