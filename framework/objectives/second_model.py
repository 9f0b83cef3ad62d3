"""Finds the reference model or the teacher that a config names."""

from framework.config import RunConfig
from framework.config.lora import split_commas
from framework.core import ConfigError
from framework.data import RunData
from framework.models import ModelSource, model_source
from framework.objectives.images import settle_images_of_second


def second_model(cfg: RunConfig, role: str, data: RunData) -> ModelSource | None:
    """Return the model of the section `role`, if the config has that, after checking that it can read the rows."""
    if role not in cfg.models:
        return None
    source = model_source(cfg.models[role], role)
    vocabulary = source.load_tokenizer().get_vocab()
    own = data.tokenizer.get_vocab()
    if differing := [token for token in own if vocabulary.get(token) != own[token]]:
        token = min(differing, key=own.__getitem__)
        is_new = token in split_commas(cfg.model.get("new_tokens"))
        raise ConfigError(
            f"{role}.name_or_path: its tokenizer differs from the model's, as for the token {token!r}. "
            + (f"Set {role}.new_tokens as well." if is_new else "Use one with the same vocabulary.")
        )
    data.check_model(source)
    settle_images_of_second(cfg, source, data)
    return source
