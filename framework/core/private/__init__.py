"""The private names of torch and transformers that this package uses. Any release of theirs may remove one."""
