"""The private names of torch, transformers and openpyxl that this package uses. Any release of theirs may remove one."""
