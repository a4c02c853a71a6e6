"""The filter language of list calls: comparisons, AND, OR, NOT and brackets."""

import operator
import re

from .protocol import ApiError, comparable_time

TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|[<>!]=|[()=<>:]|[^\s()=<>!:"]+|\S')
OPERATORS = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    ":": lambda actual, wanted: wanted == "*" or wanted.lower() in actual.lower(),
}
TIMES = {"timestamp", "receiveTimestamp", "createTime"}


def compile_filter(text, fields):
    """Returns a predicate for resources as JSON. `fields` matches the names that may be compared."""
    parser = _Parser(text, fields)
    test = parser.all_of(parser.comparison)
    if parser.tokens:
        raise parser.error()
    return test


class _Parser:
    def __init__(self, text, fields):
        self.text, self.fields, self.tokens = text, fields, TOKEN.findall(text)

    def error(self, reason="syntax error"):
        return ApiError("INVALID_ARGUMENT", f"Unparseable filter: {reason} in {self.text!r}")

    def take(self):
        if not self.tokens:
            raise self.error()
        return self.tokens.pop(0)

    def skip(self, token):
        return self.tokens[:1] == [token] and self.take()

    def all_of(self, leaf):
        tests = []
        while self.tokens and self.tokens[0] != ")":
            if tests:
                self.skip("AND")
            tests.append(self.any_of(leaf))
        return lambda resource: all(test(resource) for test in tests)

    def any_of(self, leaf):
        # Unlike in most languages, OR binds more tightly than AND.
        tests = [self.term(leaf)]
        while self.skip("OR"):
            tests.append(self.term(leaf))
        return lambda resource: any(test(resource) for test in tests)

    def term(self, leaf):
        if self.skip("NOT"):
            test = self.term(leaf)
            return lambda resource: not test(resource)
        if not self.skip("("):
            return leaf()
        test = self.all_of(leaf)
        self.take()
        return test

    def comparison(self):
        name, sign = self.take(), self.take()
        if sign not in OPERATORS:
            raise self.error()
        if not re.fullmatch(self.fields, name):
            raise self.error(f"unsupported field {name}")
        head, *rest = name.split(".")
        path = [re.sub("_(.)", lambda match: match[1].upper(), head), *rest]
        return self.term(lambda: self.value(path, OPERATORS[sign]))

    def value(self, path, compare):
        wanted = self.take()
        if wanted in ('"', "(", ")", *OPERATORS):
            raise self.error()
        if wanted.startswith('"'):
            wanted = re.sub(r"\\(.)", r"\1", wanted[1:-1])
        if path[0] in TIMES:
            wanted = comparable_time(wanted)

        def test(resource):
            for key in path:
                if key not in resource:
                    return False
                resource = resource[key]
            return compare(resource, wanted)

        return test
