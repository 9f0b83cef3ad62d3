"""Turns images into the features that a language model reads, and gives a pass the inputs that go with them."""
