"""Every change to the code of torch, transformers and peft."""
