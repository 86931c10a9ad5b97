import torch

from hpu_tp.collectives.scheduling import first_use


class BridgeParameter(torch.nn.Parameter):
    """Like the class that the lazy bridge gives parameters (core/weight_sharing.py), it hides subclasses' hooks."""

    def __getattribute__(self, name):
        return getattr(BridgeParameter, name) if name == "__torch_function__" else super().__getattribute__(name)

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(function, types, args, kwargs or {})


def test_the_first_use_of_a_bridge_parameter_is_noticed_once():
    parameter, uses = BridgeParameter(torch.arange(2.0)), []
    first_use.watch(parameter, "watcher", lambda: uses.append("used"))
    assert [(parameter + 1).tolist(), (parameter * 2).tolist()] == [[1, 2], [0, 2]]
    assert (uses, type(parameter)) == (["used"], BridgeParameter)
