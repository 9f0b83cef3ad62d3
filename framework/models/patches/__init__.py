"""Every change to the code of torch, transformers and peft. `replace.py` has the ways in which such a change is made.

`engine/loading.py` applies the patches in this order:

1. `hub_kernels`, while the model is built and straight after. The checks must see the code that will run.
2. `recurrent`, as the start-up check begins. It must precede the first forward pass, since only its wrappers can keep
   that pass from an installed kernel. It uses `scans` and `fla_versions`. Only it and `sparse`, which follows
   it for models with sparse or chunked attention, change globals of transformers' modeling files. Both use `unfolding`.
3. `attention`, if the check gets as far as trying a token tree. It is undone if the tree fails. Where the check has
   run on a small copy, `PackedModel.adopt` applies this and those two to the whole model.
4. `experts`, and with it `expert_lora`. They precede quantization: the first compares itself with the stock experts on
   their plain weights, and the second only knows peft's own class, of which quantization makes a subclass.
5. `rounding`. It precedes sharding, which hides that two modules share a weight and wraps the embeddings' `forward`.
6. `quantized`, as the marked weights move to the device, and the parallel strategy's own: Megatron cuts the stages
   and then splits the tensors, and ZeRO-3 replaces torch's `linear` during its passes alone.
7. `lora_products`. It follows step 6, since it must see which layers are quantized, replaced or hooked. It precedes
   step 8, since it does not fuse a layer whose `forward` has been replaced.
8. `copied_weights`, unless the model is sharded.
9. Compilation, through `wrappers`. It follows all of the above, which its graphs must contain.

The engine then follows its memory plan:

10. Activation checkpointing, through `wrappers`. It must lie outside a compiled `forward`, so that both of a layer's
    runs use the graph, and so that tiles can reach the uncompiled one. The check of step 9 may already apply it.

Two kinds of patch last for a single call: the tiles, through `wrappers`, and `skipping`, which the heads use.
`saving` lasts while a model is written, and `conversions` while one with divided experts is loaded or written.
`cpu_products` replaces kernels of torch for the whole process.
`context` is no patch, but carries the token tree and other settings to patched code.
"""
