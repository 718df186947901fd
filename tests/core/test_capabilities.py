"""Detection of optional hooks on users' classes."""

from types import SimpleNamespace

import jaxnet as jn
from jaxnet.core.capabilities import HasNeuronShape, HasStallLimit, SupportsReheat, SupportsSerialUpdate


class ForwardingData:
    def __init__(self, encoding):
        self.encoding = encoding

    def __getattr__(self, name):
        return getattr(self.encoding, name)


def test_hook_is_detected_without_base_class():
    class ReheatingLorenz(jn.Lorenz):
        def reheat(self, rng, solutions, data):
            return self, solutions

    assert isinstance(ReheatingLorenz(), SupportsReheat)
    assert not isinstance(ReheatingLorenz(), HasStallLimit)
    assert not isinstance(jn.Lorenz(), SupportsReheat)
    assert isinstance(SimpleNamespace(neurons=(3,)), HasNeuronShape)
    assert not isinstance(None, HasNeuronShape)


def test_hook_is_detected_through_getattr(hopfield10):
    data = ForwardingData(hopfield10.encode())
    assert isinstance(data, HasNeuronShape)
    assert isinstance(data, SupportsSerialUpdate)
    assert not isinstance(data, SupportsReheat)
