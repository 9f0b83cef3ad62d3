"""Registries map the `type` of a config section to a class or function."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar, overload

from framework.core.errors import ConfigError, suggest

DEFAULT_GROUP = "default"
T = TypeVar("T", bound=Callable[..., Any])


class Registry:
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
        module_cls: Any = None,
        force: bool = False,
    ) -> Any:
        """Register `module_cls`, or return a decorator that does. The name defaults to the class's own."""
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
        """The registered component, or None."""
        return self.modules.get(group_key, {}).get(module_key)

    def require(self, module_key: object, group_key: str = DEFAULT_GROUP, key: str = "type") -> Any:
        """The registered component. An unknown name is a config error at `key`."""
        component = self.get(module_key, group_key) if isinstance(module_key, str) else None
        if component is None:
            problem = "missing" if module_key is None else f"{module_key!r} is not in {self.name}"
            raise ConfigError(f"{key}: {problem}. {suggest(str(module_key or ''), self.modules.get(group_key, {}))}")
        return component

    def build_from_cfg(
        self, cfg: Mapping[str, Any], group_key: str = DEFAULT_GROUP, default_args: Mapping[str, Any] | None = None
    ) -> Any:
        """Call the component that `cfg["type"]` names with the other keys, which win over `default_args`."""
        arguments = {**(default_args or {}), **cfg}
        kind = arguments.pop("type", None)
        return (kind if callable(kind) else self.require(kind, group_key))(**arguments)


def build_from_cfg(
    cfg: Mapping[str, Any],
    registry: Registry,
    group_key: str = DEFAULT_GROUP,
    default_args: Mapping[str, Any] | None = None,
) -> Any:
    """`Registry.build_from_cfg`, with ModelScope's argument order."""
    return registry.build_from_cfg(cfg, group_key, default_args)
