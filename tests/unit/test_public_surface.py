"""All that the first release let programs rely on is still there. Additions are free.

`data/version_1/surface.txt` is what `surface()` said of that release, one fact a line.
"""

import inspect
import io
import re
from contextlib import redirect_stdout, suppress
from importlib import import_module

import pytest
from folders import DATA

from pytest_distrepro import ImbalanceError, Trace, cli, plugin

MODULES = ["", ".faults", ".lora", ".strategies"]
RECORD_FIELDS = "op group numel_in numel_out dtype unit phase stack reduce_op root peer tag splits"


def public(names):
    return sorted({name for name in names if not name.startswith("_")})


def signature_facts(name, function):
    parameters = inspect.signature(function).parameters.values()
    required = []
    for place, parameter in enumerate(parameters):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{name}() takes any {parameter.kind.description} arguments"
            continue
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"{name}() takes {parameter.name} at {place}"
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            yield f"{name}() takes {parameter.name} by name"
        if parameter.default is parameter.empty:
            required.append(parameter.name)
        else:
            yield f"{name}() defaults {parameter.name} to {parameter.default!r}"
    yield f"{name}() requires {required}"


def attributes_of(owner):
    """With the fields of a dataclass, which its class has only if they have defaults."""
    return public([*dir(owner), *getattr(owner, "__dataclass_fields__", ())])


def class_facts(name, cls):
    for base in public(base.__name__ for base in cls.__mro__[1:-1]):
        yield f"{name} is a {base}"
    for attribute in set(attributes_of(cls)) - set(dir(Exception)):
        yield f"{name} has {attribute}"
        if inspect.isfunction(method := getattr(cls, attribute, None)):
            yield from signature_facts(f"{name}.{attribute}", method)
    if not issubclass(cls, BaseException | Trace):
        yield from signature_facts(name, cls)


def module_facts(module):
    for short in module.__all__:
        name, value = f"{module.__name__}.{short}", getattr(module, short)
        yield f"{name} is exported"
        if short == "Collective":  # The manual calls its other fields internal.
            documented = set(RECORD_FIELDS.split()) & set(attributes_of(value))
            yield from (f"{name} has {field}" for field in documented)
        elif inspect.isclass(value):
            yield from class_facts(name, value)
        elif callable(value):
            yield from signature_facts(name, value)


def finding_facts():
    with pytest.raises(ImbalanceError) as raised:
        Trace([], None).assert_units_balanced()
    finding = raised.value.findings[0]
    for attribute in attributes_of(finding):
        value = getattr(finding, attribute)
        yield f"a finding has {attribute}"
        for plain in (str, tuple, list, bool):
            if isinstance(value, plain):
                yield f"a finding's {attribute} is a {plain.__name__}"
    yield from (f"a finding's kind may be {kind}" for kind in type(finding.kind))


def pytest_facts():
    parser = pytest.Parser(_ispytest=True)
    plugin.pytest_addoption(parser)
    for option in parser.getgroup("distrepro").options:
        yield from (f"pytest has {name}" for name in option.names())
    yield from (f"pytest has the ini name {name}" for name in parser._inidict)
    yield from (f"pytest has the fixture {name}" for name in public(plugin.__all__))


def help_of(*command):
    with redirect_stdout(io.StringIO()) as text, suppress(SystemExit):
        cli.main([*command, "--help"])
    return text.getvalue()


def command_facts():
    yield from signature_facts("pytest_distrepro.cli.main", cli.main)
    for command in re.findall(r"^    (\w+) ", help_of(), re.MULTILINE):
        usage = help_of(command).partition("\n\n")[0]
        for option in re.findall(r"--[\w-]+", usage):
            yield f"distrepro {command} has {option}"


def surface():
    modules = (import_module(f"pytest_distrepro{name}") for name in MODULES)
    in_modules = (fact for module in modules for fact in module_facts(module))
    return {*in_modules, *finding_facts(), *pytest_facts(), *command_facts()}


def test_nothing_public_was_lost():
    promised = (DATA / "version_1" / "surface.txt").read_text().splitlines()
    assert sorted(set(promised) - surface()) == []
