"""A subclass of Tensor is taken only where its memory is its value."""

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right

from dispatcher import FmhaKernelConfig, GemvConfig, InputError, ReduceConfig
from dispatcher.torch import Operator, scaled_dot_product_attention

SOFTMAX = ReduceConfig(data_type="fp16", function="softmax")


class Tagged(torch.Tensor):
    pass


class Weight(torch.nn.Parameter):
    pass


class Scaled(torch.Tensor):
    """Stands for one whose operations see another value than its memory holds."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs)


class Inherited(Scaled):
    pass


class Dispatched(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def test_a_causal_bias_is_refused_with_the_mask_to_use():
    q, bias = torch.randn(1, 2, 9, 16).half(), causal_lower_right(9, 9)
    operator = Operator(FmhaKernelConfig(hdim_q=16))
    fmha = operator.dispatcher
    for call in (operator, fmha, fmha.run, fmha.reference, fmha.explain, fmha.prepare):
        with pytest.raises(InputError, match=r'bias is a CausalBias.*mask="bottom_right"'):
            call(q, q, q, bias=bias)
    with pytest.raises(Exception, match="bias is a CausalBias"):
        compiled(lambda q, bias: operator(q, q, q, bias=bias))(q, bias)


@pytest.mark.parametrize("kind", [Scaled, Inherited, Dispatched])
def test_a_subclass_with_operations_of_its_own_is_refused_in_every_role(kind):
    softmax, x = Operator(SOFTMAX).dispatcher, torch.randn(3, 8).half()
    odd = torch.Tensor._make_subclass(kind, x.clone())
    softmax(x, out=softmax(x))  # A remembered plan must not let it by.
    calls = {
        "x": lambda: softmax(odd),
        "out": lambda: softmax(x, out=odd),
        "weight": lambda: Operator(GemvConfig()).pack(odd),
    }
    for name, call in [*calls.items(), ("out", lambda: softmax.verify(odd, x))]:
        with pytest.raises(InputError, match=f"{name} is a {kind.__name__}, which redefines"):
            call()


def test_no_view_or_graph_strips_the_subclass():
    q = torch.randn(1, 2, 9, 16).half()
    mask, softmax = torch.zeros(9, 9).as_subclass(Scaled), Operator(SOFTMAX)
    for query in (q, q[0], q.as_subclass(Tagged)):
        with pytest.raises(InputError, match="is a Scaled"):
            scaled_dot_product_attention(query, query, query, mask)
    with pytest.raises(InputError, match="out is a Scaled"):
        softmax(q.as_subclass(Tagged), out=q.clone().as_subclass(Scaled))
    with pytest.raises(Exception, match="attn_mask is a Scaled"):
        compiled(scaled_dot_product_attention)(q, q, q, mask)
    with pytest.raises(Exception, match="x is a Scaled"):
        compiled(lambda x: softmax(x))(q.as_subclass(Scaled))


@pytest.mark.parametrize("kind", [torch.nn.Parameter, Weight, Tagged])
def test_a_subclass_that_only_labels_a_tensor_works(kind):
    softmax, x = Operator(SOFTMAX), torch.randn(3, 8).half()
    labelled = torch.Tensor._make_subclass(kind, x)
    for call in (softmax, softmax.dispatcher):
        assert torch.equal(call(labelled), softmax(x))
    if kind is not Tagged:  # PyTorch's compiled code hands that to no custom op.
        assert torch.equal(compiled(lambda x: softmax(x))(labelled), softmax(x))
