"""A program's own classes as state."""

import enum
import sys
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

import pytest
import torch

from tenuto import CorruptSnapshot, InvalidInput
from tenuto.state import FixedState, State, classes, codec, register_state_type
from tenuto.state.blob import Blob


class Pair(NamedTuple):
    hidden: torch.Tensor
    step: int


@dataclass(frozen=True, slots=True)
class Carry:
    pair: Pair
    notes: list = field(default_factory=list)


@dataclass
class Doubled:
    value: int

    def __post_init__(self):
        self.value *= 2
        self.extra = "set here"


@pytest.fixture
def reloaded(tmp_path, monkeypatch):
    """Saves a value, and loads it as a process would that has never staged one."""
    monkeypatch.setattr(classes, "_registered", {})

    def reload(value):
        State(value=FixedState(value)).save(tmp_path / "state")
        monkeypatch.setattr(classes, "_by_name", {})
        return State(value=FixedState()).load(tmp_path / "state").value

    return reload


def test_instances_come_back_as_they_were(reloaded):
    value = [Carry(Pair(torch.ones(2), 3), ["a"]), Doubled(2), torch.arange(3.0).topk(1)]
    for held in (FixedState(value), reloaded(value)):
        carry, doubled, top = held.view()
        assert (type(carry), type(carry.pair), carry.notes) == (Carry, Pair, ["a"])
        assert (carry.pair.hidden.tolist(), carry.pair.step) == ([1, 1], 3)
        assert (type(doubled), doubled.value, doubled.extra) == (Doubled, 4, "set here")
        assert (type(top), top.indices.tolist()) == (type(value[2]), [2])
        carry.pair.hidden.zero_()
        assert held.view()[0].pair.hidden.sum() == 2


def test_a_class_that_is_not_loaded_is_named_and_can_be_registered(reloaded):
    @dataclass
    class Old:
        step: int

    class Local(NamedTuple):
        step: int

    @dataclass
    class New:
        step: int
        gained: list = field(default_factory=list)

    assert reloaded(Local(1)).view().step == 1
    held = reloaded(Old(1))
    with pytest.raises(CorruptSnapshot, match=r"Old.*register_state_type"):
        held.view()
    register_state_type(New, name=f"{__name__}:{Old.__qualname__}")
    assert held.view() == New(1, [])


def test_any_class_can_be_registered_with_two_functions(reloaded):
    with pytest.raises(TypeError, match="register_state_type"):
        FixedState(Fraction(1, 3))
    with pytest.raises(InvalidInput, match="flatten and unflatten"):
        register_state_type(Fraction)
    register_state_type(Fraction, Fraction.as_integer_ratio, lambda pair: Fraction(*pair))
    assert FixedState({"third": Fraction(1, 3)}).view() == {"third": Fraction(1, 3)}
    Phase = enum.IntEnum("Phase", "LISTENING SPEAKING")
    register_state_type(Phase, int, Phase)
    assert FixedState(Phase.SPEAKING).view() is Phase.SPEAKING


@pytest.mark.parametrize("name", ["this:s", "builtins:print", "fractions:Decimal"])
def test_a_stored_name_imports_and_calls_nothing(name, capsys):
    blob = Blob.decode(codec.pack({"$object": [name, {}]}, {}), None)
    with pytest.raises(CorruptSnapshot, match="has not loaded"):
        blob.view()
    assert "this" not in sys.modules
    assert capsys.readouterr().out == ""
