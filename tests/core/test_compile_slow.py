import torch

from hooklog import Registry, Validator, guard


def test_a_validator_works_inside_a_full_graph():
    validator = Validator(Registry.preset("lightning"))

    @torch.compile(fullgraph=True, backend="eager")
    def step(x):
        outer = validator.resolve_current()
        with validator.hook("training_step"):
            inner = validator.resolve_current(on_epoch=True)
        plain = validator.resolve("test_step")
        return x * torch.tensor([*outer, *inner, *plain, validator.can_log()])

    with validator.hook("validation_step"):
        assert step(torch.ones(7)).tolist() == [0, 1, 1, 1, 0, 1, 1]
        assert validator.current == "validation_step"
    with validator.hook("on_after_backward"):
        assert step(torch.ones(7)).tolist() == [1, 0, 1, 1, 0, 1, 1]


def test_a_guarded_modules_first_call_may_be_compiled():
    @guard(Registry.preset("lightning"))
    class Net(torch.nn.Module):
        def log(self, name, value, on_step=None, on_epoch=None):
            return value * on_step + 10 * on_epoch

        def training_step(self, x):
            return self.log("x", x, None, True)

    step = torch.compile(Net().training_step, fullgraph=True, backend="eager")
    assert step(torch.ones(())).item() == 11


def test_guarded_hooks_do_not_share_one_recompile_limit():
    registry = Registry.preset("lightning")
    hooks = list(registry)[:10]
    methods = {hook: lambda self, x: x + len(self.validator.current) for hook in hooks}
    body = {"log": lambda self, **levels: None, **methods}
    net = guard(registry)(type("Net", (torch.nn.Module,), body))()
    for hook in hooks:
        compiled = torch.compile(getattr(net, hook), fullgraph=True, backend="eager")
        assert compiled(torch.zeros(())).item() == len(hook)
