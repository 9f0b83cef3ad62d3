"""The type of a config that has been checked and has all its defaults filled in."""

from typing import TYPE_CHECKING

from framework.core.config.mapping import Config
from framework.core.config.schema import Root

if TYPE_CHECKING:

    class RunConfig(Root, Config):
        """Type checkers see the schema's sections, so that they find a misspelt key or a value of the wrong type."""

else:
    # At run time it stays the one `Config` that users' hooks may read and change.
    RunConfig = Config
