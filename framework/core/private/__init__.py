"""The private names of other libraries that this package uses. Any release of theirs may remove one."""
