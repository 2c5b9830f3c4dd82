"""Parse options that are written in YAML."""

import re
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

MAX_CONFIG_SIZE = 2**18  # characters, both as written and with aliases expanded
MAX_CONFIG_DEPTH = 100

_TOO_DEEP = f"it is nested more than {MAX_CONFIG_DEPTH} deep"
_TAG = "tag:yaml.org,2002:"
_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")
_NO_NUMBER = re.compile(r"[-+]?(0[\d_]+|\d[\d_]*:.*)")  # YAML 1.1 reads `010` as 8, and `1:30` as 90
_NAMING = re.compile(r"(^|[_-])(dir|name|path|revision)$")


class _LimitError(Exception):
    pass


class _BoundedLoader(yaml.SafeLoader):
    """Measures each node with its aliases expanded, since merging, copying or printing a value expands them."""

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self._expanded_size = 0
        self._extents: dict[yaml.Node, tuple[int, int]] = {}  # the size and depth of each complete node

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, start_size = self.peek_event(), self._expanded_size
        node: Any = super().compose_node(parent, index)
        location = f"in line {event.start_mark.line + 1}"
        if isinstance(event, yaml.AliasEvent):
            if node not in self._extents:
                raise _LimitError(
                    f"{location}, the alias `*{event.anchor:.80}` is inside its own anchor, so {_TOO_DEEP}"
                )
            self._expanded_size += self._extents[node][0]
        elif isinstance(node, yaml.ScalarNode):
            self._expanded_size += len(node.value) or 1
            self._extents[node] = (self._expanded_size - start_size, 0)
        else:
            children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
            depth = 1 + max((self._extents[child][1] for child in children), default=0)
            if depth > MAX_CONFIG_DEPTH:
                raise _LimitError(f"{location}, {_TOO_DEEP}")
            self._expanded_size += 1
            self._extents[node] = (self._expanded_size - start_size, depth)
        if self._expanded_size > MAX_CONFIG_SIZE:
            raise _LimitError(f"{location}, its aliases expand to more than {MAX_CONFIG_SIZE:,} characters")
        return node


class _Loader(_BoundedLoader):
    """It reads `1e-5` as a number, leaves names such as `1.10` as they are written, and takes an option only once."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        if kind is not yaml.ScalarNode or not implicit[0]:
            return tag
        if tag == f"{_TAG}timestamp" or _NO_NUMBER.fullmatch(value):
            return f"{_TAG}str"
        return f"{_TAG}float" if _EXPONENT.fullmatch(value) else tag

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), dict[str, yaml.Node]()
        for key, value in node.value:
            name = str(key.value)
            earlier = seen.setdefault(name.replace("-", "_"), value)
            if earlier.value != value.value and name != "<<":
                problem = f"`{name:.80}` is set twice, first in line {earlier.start_mark.line + 1}"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            if name == "env" and isinstance(value, yaml.MappingNode):
                for _, variable in value.value:
                    self._keep_as_written(variable)
            elif _NAMING.search(name) and value.value not in ("true", "false"):
                self._keep_as_written(value)
        return node

    def _keep_as_written(self, node: yaml.Node) -> None:
        if node.tag.removeprefix(_TAG) in ("int", "float", "bool"):
            read = self.yaml_constructors[node.tag](self, node)
            node.tag = node.tag if str(read) == node.value else f"{_TAG}str"


def parse_config(text: str | bytes, name: object) -> dict[str, Any]:
    """`name` is what errors call the text."""
    if len(text) > MAX_CONFIG_SIZE:
        raise ValueError(f"{name} is too large: the limit is {MAX_CONFIG_SIZE:,} bytes.")
    try:
        config = yaml.load(text, _Loader)
    except _LimitError as error:
        raise ValueError(f"{name} is too large: {error}.") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise ValueError(f"{name} is not valid YAML: {_cause(error)}.") from None
    if not isinstance(config, dict):
        raise ValueError(f"{name} must hold lines of `option: value`.")
    return {str(key).replace("-", "_"): value for key, value in config.items()}


def read_config(path: Path) -> dict[str, Any]:
    if not path.expanduser().exists():
        raise FileNotFoundError(f"There is no file {path}.")
    with path.expanduser().open("rb") as file:
        return parse_config(file.read(MAX_CONFIG_SIZE + 1), path)


def _cause(error: Exception) -> str:
    if isinstance(error, yaml.reader.ReaderError):
        return "it is not UTF-8 text, or has a control character. Save it as UTF-8"
    if not (isinstance(error, yaml.MarkedYAMLError) and error.problem_mark):
        return str(error)
    problem = "a tab stands where spaces must" if r"'\t'" in str(error.problem) else error.problem
    if "\xa0" in (error.problem_mark.buffer or ""):
        problem = f"{problem}, perhaps because the text has no-break spaces"
    context = f" ({error.context} in line {error.context_mark.line + 1})" if error.context_mark else ""
    return f"in line {error.problem_mark.line + 1}, {problem}{context}"
