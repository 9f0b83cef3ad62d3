"""Every name of an earlier release that has since moved or changed. Nothing here is needed to read the rest.

`modules.py` has old module paths, `names.py` old attributes and arguments, `trainer.py` the trainer's methods that now
belong to its parts, `objective.py` the record that a trainer's `objective` used to be, and `tree.py` old members of
the token tree.
"""

from framework.compat.names import add_released_names
from framework.compat.objective import objective_class_of
from framework.compat.trainer import connect_released_methods

__all__ = ["add_released_names", "connect_released_methods", "objective_class_of"]
