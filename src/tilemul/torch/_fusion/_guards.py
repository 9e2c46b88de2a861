"""Moves the plainest reads and guards, which are most of a script, into one native call."""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Sequence
from typing import Any

from tilemul._native import Check, Guards
from tilemul.torch._fusion._objects import ABSENT
from tilemul.torch._fusion._script import Script

_ARGUMENTS = "module", "args", "kwargs"
_NAME, _OPERAND = r"(\w+)", r"(\w+|'\w*')"
_READS = {
    Check.dictionary: rf"{_NAME}\.__dict__|object\.__getattribute__\({_NAME}, '__dict__'\)",
    Check.item: rf"{_NAME}\[{_OPERAND}\]",
    Check.length: rf"len\({_NAME}\)",
}
_CONDITIONS = {
    Check.identical: rf"{_NAME} is {_NAME}",
    Check.type: rf"type\({_NAME}\) is {_NAME}",
    Check.equal: rf"type\({_NAME}\) is type\({_NAME}\) and \1 == \2",
    Check.lacks: rf"{_OPERAND} not in {_NAME}",
    Check.empty: rf"{_NAME} == {{}}",
}
_PATTERNS = [
    *((check, re.compile(rf"(?P<value>\w+) = (?:{text})")) for check, text in _READS.items()),
    *((check, re.compile(rf"if not \({x}\): return MISS")) for check, x in _CONDITIONS.items()),
]


class NativeGuards:
    """`lines` has what is left of the script's level 0."""

    def __init__(self, script: Script) -> None:
        self._script = script
        self._constants: dict[str, Any] = {}
        self._variables = dict.fromkeys(_ARGUMENTS)  # in the order of their registers
        self._steps: list[tuple[Check, list[str]]] = []
        self._class_entries: list[list[str]] = []
        self.lines = [line for line in script.levels[0] if not self._take(line)]
        for owner, key, value in script.shared_items.values():
            self._take_shared(owner, key, value)
        self._distinct = [name for name in script.distinct if self._is_known(name)]
        if len(self._distinct) < len(script.distinct):
            names, self._distinct = ", ".join(script.distinct), []
            count = len(script.distinct)
            self.lines.append(f"if len({{*map(id, ({names}))}}) < {count}: return MISS")

    def _is_known(self, text: str) -> bool:
        if text[0] == "'" or text.isdigit():
            value = ast.literal_eval(text)
            self._constants[text] = sys.intern(value) if type(value) is str else value
        elif self._script.is_constant(text):
            self._constants[text] = self._script.value_of(text)
        return text in self._constants or text in self._variables

    def _add(self, check: Check, value: str | None, operands: list[str]) -> None:
        self._steps.append((check, operands))
        self._variables |= {value: None} if value else {}

    def _take(self, line: str) -> bool:
        for check, pattern in _PATTERNS:
            if match := pattern.fullmatch(line):
                value = match.groupdict().get("value")
                operands = [text for text in match.groups() if text][bool(value) :]
                if all(map(self._is_known, operands)):
                    self._add(check, value, operands[:: -1 if check is Check.lacks else 1])
                    return True
        return False

    def _take_shared(self, owner: Any, key: str, value: Any) -> None:
        operands = [*map(self._script.constant, (owner, sys.intern(key), value))]
        for operand in operands:
            self._is_known(operand)
        if issubclass(type(owner), type):
            self._class_entries.append(operands)
        elif issubclass(type(owner), dict):
            self._add(Check.entry, None, operands)
        else:
            self._add(Check.attribute, found := self._script.new_variable(), operands[:2])
            self._add(Check.identical, None, [found, operands[2]])

    def opening(self, following: Sequence[str]) -> list[str]:
        """The lines that run the guards, and define the variables that the following ones use."""
        numbers = {name: i for i, name in enumerate([*self._constants, *self._variables])}

        def step(check: Check, operands: list[str]) -> tuple[Check, int, int, int]:
            a, b, c = (numbers[name] for name in (*operands, operands[0], operands[0])[:3])
            return check, a, b, c

        used = set(re.findall(r"\w+", " ".join(following)))
        results = [name for name in self._variables if name in used and name not in _ARGUMENTS]
        guards = Guards(
            tuple(self._constants.values()),
            ABSENT,
            [step(*each) for each in self._steps],
            [step(Check.entry, operands) for operands in sorted(self._class_entries)],
            [numbers[name] for name in self._distinct],
            [numbers[name] for name in results],
        )
        return [
            f"found = {self._script.constant(guards.check)}(module, args, kwargs)",
            "if found is None: return MISS",
            f"[{', '.join(results)}], found = found, None",
        ]
