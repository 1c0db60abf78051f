"""Finds the commands in a shell script, with its variables filled in. Nothing in it is run.

A variable without a value, or the output of a command, stays as text with a `$` in it.
"""

from __future__ import annotations

import ast
import operator
import re
import shlex
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from emulator.common.errors import InputError

_NESTED = r"\((?:[^()]|\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))*\)"
_EXPANSION = rf"\${_NESTED}|\$\{{(?:[^{{}}]|\{{[^{{}}]*\}})*\}}|`[^`]*`|\$(?:[A-Za-z_]\w*|[\d@*#])"
_TOKEN = re.compile(
    rf"""\#.*|;;|&&|\|\||[\n;|()]|(?:'[^']*'|"(?:\$\([^()]*\)|\\.|[^"\\])*"|{_EXPANSION}|\\.|[^\s;|()])+"""
)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_HERE_DOCUMENT = re.compile(r"<<-?\s*['\"]?(\w+)['\"]?.*\n(?s:.*?)^\s*\1$", re.MULTILINE)
_FLAG_LIST = re.compile(r"args$|opts$|options$|flags$|params$|^extra", re.IGNORECASE)
_OPERATORS: dict[object, Callable[[Any, Any], Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul},
    **{ast.Div: operator.floordiv, ast.Mod: operator.mod},
    **{f"-{name}": getattr(operator, name) for name in ("eq", "ne", "gt", "ge", "lt", "le")},
}
_LEADING = ("then", "else", "do", "{", "export", "local", "readonly", "declare", "-a")
"""These words come before a statement, and do not change it."""
_LONGEST = 100_000


def split(text: str) -> list[str]:
    """Quotes are removed, and a word that holds flags, as in `bash -c "..."`, is split again."""
    try:
        words = shlex.split(text)
    except ValueError:
        raise InputError(f"a quote is not closed in {text[:60]!r}. Close it.") from None
    again = re.compile(r"(^|\s)--\w[\w.-]*\s|\s--\w")
    return [part for word in words for part in (split(word) if again.search(word) else [word])]


class _Branch(NamedTuple):
    """An open `if`, `case` or loop. None stands for what the script does not settle."""

    runs: bool | None
    has_run: bool | None = True
    """Whether this branch of it or an earlier one runs."""
    word: str | None = None
    """What a `case` matches."""


class Script:
    def __init__(self, text: str) -> None:
        self.variables: dict[str, str] = {}
        self.commands: list[list[str]] = []
        self.left_out: list[str] = []
        """These variables hold flags that the script does not settle."""
        self._branches: list[_Branch] = []
        self.batch = split(" ".join(re.findall(r"^#SBATCH\s+([^#\n]*)", text, re.MULTILINE)))
        for words in _statements(re.sub(r"\\[ \t]*\n", "", _HERE_DOCUMENT.sub("", text))):
            self._run(words)

    def _run(self, words: list[str]) -> None:
        while words and words[0] in _LEADING:
            if words.pop(0) == "else":
                self._next_branch(True)
        first = words[0] if words else ":"
        joints = [at for at, word in enumerate(words) if word in ("&&", "||")]
        case_word = self._branches[-1].word if self._branches else None
        if first in ("if", "case"):
            word = self._word("".join(words[1:2])) if first == "case" else None
            self._branches.append(_Branch(False, False, word))
        if first in ("if", "elif"):
            self._next_branch(self._test(words[1:]))
        elif first in ("for", "while", "until"):  # one that reads the script's arguments finds none
            self._branches.append(_Branch(not re.search(r"\$\{?[1#@]|getopts", " ".join(words))))
        elif first in ("fi", "esac", "done"):
            del self._branches[-1:]
        elif words[-1:] == [")"] and "(" not in words and case_word is not None:
            matches = (fnmatchcase(case_word, self._word(pattern)) for pattern in words)
            self._next_branch(None if "$" in case_word else any(matches))
        elif first in ("[", "[[") and joints:
            passed = self._test(words[: joints[-1]])
            self._branches.append(_Branch(None if passed is None else passed == (words[joints[-1]] == "&&")))
            self._run(words[joints[-1] + 1 :])
            self._branches.pop()
        elif all(branch.runs is not False for branch in self._branches):
            self._command(words)

    def _next_branch(self, passed: bool | None) -> None:
        if self._branches:
            _, earlier, word = self._branches.pop()
            runs = False if earlier or passed is False else None if earlier is None else passed
            self._branches.append(_Branch(runs, earlier if runs is False else runs, word))

    def _test(self, words: list[str]) -> bool | None:
        for joint, decisive in (("||", True), ("&&", False)):
            if joint in words:
                sides = self._test(words[: words.index(joint)]), self._test(words[words.index(joint) + 1 :])
                return decisive if decisive in sides else None if None in sides else not decisive
        parts = [self._word(word) for word in words if word not in ("[", "]", "[[", "]]")]
        if len(parts) == 2 and parts[0] in ("-z", "-n"):
            return (not parts[1] or "$" in parts[1]) == (parts[0] == "-z")
        if len(parts) != 3 or "$" in "".join(parts):
            return {"true": True, "false": False}.get(" ".join(parts))
        left, sign, right = parts
        if sign in ("=", "==", "!="):
            return fnmatchcase(left, right) != (sign == "!=")
        numbers = sign in _OPERATORS and left.isdecimal() and right.isdecimal()
        return bool(_OPERATORS[sign](int(left), int(right))) if numbers else None

    def _command(self, words: list[str]) -> None:
        while words and (assignment := _ASSIGNMENT.fullmatch(words[0])):
            name, adds, value = assignment.groups()
            if words[1:2] == ["("]:
                value, words = " " + self._expanded(" ".join(words[2:-1])), []
            else:
                value, words = self._word(value), words[1:]
            if any(branch.runs is None for branch in self._branches):
                if "--" in value:
                    self.left_out.append(name)
                    continue
                value, adds = f"${name}", ""
            self.variables[name] = (self.variables.get(name, "") * bool(adds) + value)[:_LONGEST]
        if words and words[0] not in ("echo", "printf"):
            command = split(self._expanded(" ".join(words)))
            if self.commands and command and command[0].startswith("--"):  # a text file with a flag a line
                self.commands[-1] += command
            else:
                self.commands.append(command)

    def _word(self, word: str) -> str:
        return self._expanded(" ".join(shlex.split(re.sub(r"\$" + _NESTED, _without_spaces, word))))

    def _expanded(self, text: str) -> str:
        return re.sub(_EXPANSION, lambda found: self._value(found[0]), text)[:_LONGEST]

    def _value(self, expansion: str) -> str:
        if sum_ := re.fullmatch(r"\$\(\((.*)\)\)", expansion, re.DOTALL):
            text = re.sub(
                r"(?<![\w$])[A-Za-z_]\w*", lambda name: self._value(f"${name[0]}"), self._expanded(sum_[1])
            )
            try:
                return str(_arithmetic(ast.parse(text.strip(), mode="eval").body))
            except (SyntaxError, ValueError, ArithmeticError, RecursionError):
                return next(iter(re.findall(r"\$\w+", text)), "$(...)")
        parts = re.fullmatch(r"\$\{?([\w@*#]+)(\[[@*]\])?(?::?([-=+?])(.*?))?\}?", expansion, re.DOTALL)
        if not parts:
            return "$(...)"
        name, array, sign, other = parts.groups()
        value = self.variables.get(name)
        if sign == "+":
            return self._word(other) if value else ""
        if sign in ("-", "=") and (not value or re.fullmatch(r"\$\d", value)):
            value = self._word(other)
            self.variables |= {name: value} if sign == "=" else {}
        if value is None and (array or name in "@*" or _FLAG_LIST.search(name)):
            self.left_out += [name] * (name not in "@*")
            return ""
        return f"${name}" if value is None else value


def _without_spaces(found: re.Match[str]) -> str:
    return "".join(found[0].split())


def _statements(text: str) -> Iterator[list[str]]:
    """An array's lines stay together, and a `case`'s pattern ends at its bracket."""
    words: list[str] = []
    for token in _TOKEN.findall(text):
        inside = "(" in words and any(word.endswith("=") for word in words[: words.index("(")][-1:])
        if token not in ("\n", ";", ";;") and not token.startswith("#"):
            words.append(token)
        if token == ")" or (token in ("\n", ";", ";;") and not inside):
            yield words
            words = []
    yield words


def _arithmetic(node: ast.expr) -> int:
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return int(_OPERATORS[type(node.op)](_arithmetic(node.left), _arithmetic(node.right)))
    return int(ast.unparse(node))
