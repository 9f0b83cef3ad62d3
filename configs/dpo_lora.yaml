# DPO with LoRA, on the model that sft_lora.json leaves, with the settings that are changed most often.
model:
  name_or_path: work_dirs/sft_lora/output
  lora: {r: 16, alpha: 32}
dataset:
  train: configs/data/house_style.jsonl
  val_ratio: 0.25
preprocessor:
  max_length: 1024
train:
  type: dpo-trainer
  work_dir: work_dirs/dpo_lora
  max_epochs: 2
  loss: {type: sigmoid, beta: 0.1}
  dataloader: {global_batch_size: 8}
  optimizer: {type: AdamW, lr: 1e-4}
  lr_scheduler:
    type: cosine
    options:
      warmup: {warmup_iters: 2}
