"""Registries map the `type` of a config section to a class or function."""

from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar, overload

from framework.core.errors import ConfigError, suggest

DEFAULT_GROUP = "default"
T = TypeVar("T", bound=Callable[..., Any])


class GivenName(str):
    """The name of a function or class that was given in place of a name. Every registry finds that under it.

    In JSON, and in a pickle, it is plain text.
    """

    component: Callable[..., object]

    def __new__(cls, name: str, component: Callable[..., object]) -> Self:
        given = super().__new__(cls, name)
        given.component = component
        return given

    def as_text(self) -> str:
        """Return the name alone."""
        return super().__str__()

    def __str__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (self.as_text(),)


class Registry:
    """A table of components by name, with the interface of ModelScope's `Registry`.

    Args:
        name: What messages call the registry, such as `LOSSES`.

    Attributes:
        modules: The components by group and then by name. A name need only be unique within its group.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.modules: dict[str, dict[str, Any]] = {DEFAULT_GROUP: {}}

    @overload
    def register_module(
        self, group_key: str = ..., module_name: str | None = ..., module_cls: None = ..., force: bool = ...
    ) -> Callable[[T], T]: ...

    @overload
    def register_module(
        self, group_key: str = ..., module_name: str | None = ..., *, module_cls: T, force: bool = ...
    ) -> T: ...

    def register_module(
        self,
        group_key: str = DEFAULT_GROUP,
        module_name: str | None = None,
        module_cls: T | None = None,
        force: bool = False,
    ) -> T | Callable[[T], T]:
        """Register a class or function, directly or as a decorator.

        Args:
            group_key: The group to put it in.
            module_name: The name that configs use for it. The default is its `__name__`.
            module_cls: The class or function. Leave it out to get a decorator.
            force: Whether it may replace a component of the same name.

        Returns:
            `module_cls`, or without it a decorator that registers its argument and returns it.

        Raises:
            KeyError: The name is taken, and `force` is not set.
        """
        if not isinstance(group_key, str):
            raise TypeError(f"write @{self.name}.register_module(module_name=...), with the brackets")

        def register(component: T) -> T:
            name = module_name or component.__name__
            group = self.modules.setdefault(group_key, {})
            if name in group and not force:
                raise KeyError(f"'{name}' is already in {self.name}. Choose another name, or pass force=True.")
            group[name] = component
            return component

        return register if module_cls is None else register(module_cls)

    def get(self, module_key: str, group_key: str = DEFAULT_GROUP) -> Any:
        """Return the component that is registered as `module_key` in the group, or None."""
        if isinstance(module_key, GivenName):
            return module_key.component
        return self.modules.get(group_key, {}).get(module_key)

    def require(self, module_key: object, group_key: str = DEFAULT_GROUP, key: str = "type") -> Any:
        """Return the component that is registered as `module_key` in the group.

        Raises:
            ConfigError: There is none. The message starts with the config's dotted `key`, and offers the nearest name.
        """
        component = self.get(module_key, group_key) if isinstance(module_key, str) else None
        if component is None:
            problem = "missing" if module_key is None else f"{module_key!r} is not in {self.name}"
            raise ConfigError(f"{key}: {problem}. {suggest(str(module_key or ''), self.modules.get(group_key, {}))}")
        return component

    def build_from_cfg(
        self, cfg: Mapping[str, Any], group_key: str = DEFAULT_GROUP, default_args: Mapping[str, Any] | None = None
    ) -> Any:
        """Call the component that a config section names, and return the result.

        Args:
            cfg: `type` is a registered name, or the class or function itself. The other keys are its arguments.
            group_key: The group in which the name is looked up.
            default_args: Further arguments. The keys of `cfg` win over them.
        """
        arguments = {**(default_args or {}), **cfg}
        kind = arguments.pop("type", None)
        component = kind if callable(kind) else self.require(kind, group_key)
        return component(**arguments)


def build_from_cfg(
    cfg: Mapping[str, Any],
    registry: Registry,
    group_key: str = DEFAULT_GROUP,
    default_args: Mapping[str, Any] | None = None,
) -> Any:
    """Build the component that `cfg` names in `registry`. This is `Registry.build_from_cfg` as a function."""
    return registry.build_from_cfg(cfg, group_key, default_args)
