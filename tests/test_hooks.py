import types

from hpu_tp.hooks import Interception


def test_an_interception_spares_a_later_wrapper_and_never_piles_up_under_it():
    calls = []
    library = types.ModuleType("library")
    library.run = lambda: calls.append("run")

    def wrap(run):
        return lambda: (calls.extend(hooks.listeners), run())

    hooks = Interception(lambda: hooks.patch(library, "run", wrap))
    original = library.run
    with hooks.listening("first"):
        ours = library.run
        library.run = lambda: (calls.append("theirs"), ours())
    for _ in range(3):
        with hooks.listening("again"):
            calls.clear()
            library.run()
            assert calls == ["theirs", "again", "run"]
    library.run = ours
    with hooks.listening("last"):
        pass
    assert library.run is original
