"""The program that test_compute_sanitizer.py runs: checked calls that reach every kind of kernel."""

import sys

from dispatcher import setup_dispatcher
from dispatcher.core.call.samples import sample_inputs
from tests.ops.fmha.engine import NeverIdle
from tests.support import planted

FMHA = {"op": "fmha", "lse": True}
CAUSAL = FMHA | {"mask": "bottom_right"}
RAGGED = {"batch": 1, "nhead_q": 2, "seqlen_q": 270, "seqlen_k": 520}
MANY_JOBS = {"batch": 3, "nhead_q": 24, "nhead_k": 1, "seqlen_q": 130, "seqlen_k": 136}
DECODE = {"nhead_q": 8, "nhead_k": 2, "seqlen_q": 1, "seqlens_k": [700, 0, 33], "num_splits": 3}
PACKED = {"seqlens_q": [130, 0, 1, 64], "seqlens_k": [130, 5, 200, 0]}
ATTENTION = [
    (CAUSAL, RAGGED),
    (CAUSAL, MANY_JOBS),
    (CAUSAL, DECODE),
    (CAUSAL, PACKED),
    (FMHA | {"hdim_q": 64, "vlayout": "c"}, RAGGED | {"bias": "bool"}),
    (FMHA | {"hdim_q": 256}, RAGGED),
    (CAUSAL, DECODE | {"page_size": 16}),
    (CAUSAL | {"kv_data_type": "fp8"}, DECODE | {"page_size": 16}),
    (FMHA | {"vlayout": "c"}, RAGGED | {"seqlen_k": 393}),
]
BACKWARD = {"op": "fmha_bwd", "mask": "bottom_right"}
GRADIENTS = [
    (BACKWARD | {"deterministic": True}, PACKED),
    (BACKWARD, RAGGED | {"nhead_k": 1}),
    (BACKWARD | {"hdim_q": 64}, {"batch": 3, "nhead_q": 24, "seqlen_q": 130, "seqlen_k": 136}),
    (BACKWARD | {"hdim_q": 64, "dropout": True, "bias_grad": True, "sinks_grad": True}, RAGGED),
    (BACKWARD | {"hdim_q": 256, "deterministic": True}, RAGGED),
]
FORMATS = ("int8", "q4_0", "q4_1", "q8_0", "q4_k", "q6_k")

GROUPS = {
    "wgmma": [
        *ATTENTION,
        (CAUSAL, MANY_JOBS | {"page_size": 16}),
        (CAUSAL | {"vlayout": "c"}, DECODE),
    ],
    "mma": [*ATTENTION, (FMHA | {"hdim_q": 35}, RAGGED)],
    "wgmma backward": GRADIENTS,
    "mma backward": [GRADIENTS[0], (BACKWARD | {"hdim_q": 40, "data_type": "fp32"}, PACKED)],
    "rope": [
        ({"op": "rope", "style": style, "hdim": 80, "rotary_dim": 22}, {})
        for style in ("half", "interleaved")
    ]
    + [({"op": "rope"}, {"angles": "tables"}), ("kv_append_fp8", {"packed": True, "page_size": 16})],
    "gemv": [
        ({"op": "gemv", "weight_format": name}, {"n": 37, "k": 768, "m": m})
        for name in FORMATS
        for m in (1, 5)
    ]
    + [({"op": "gemv", "weight_format": name}, {"n": 37, "k": 1024, "m": 40}) for name in ("int8", "q4_k")]
    + [({"op": "gemv", "weight_format": "q4_0", "data_type": "fp32"}, {"n": 37, "k": 1056, "m": 40})]
    + [
        ({"op": op, "weight_format": name}, {}) for op in ("gemv", "dequantize") for name in ("q3_k", "mxfp4")
    ],
    "reduce": [
        ({"op": "reduce", "function": function}, {"rows": rows, "length": length})
        for function in ("softmax", "layernorm")
        for rows, length in ((7, 33), (7, 4097), (3, 20000), (70, 50257), (2, 600000))
    ]
    + [({"op": "reduce_bwd", "function": "rmsnorm"}, {"rows": 37, "length": 333})],
}


def main(group, fault=()):
    import cupy

    cupy.cuda.set_allocator(None)  # A stray access would land unseen in the pool's memory.
    variants = {"wgmma": NeverIdle(), "mma": "mma", "wgmma backward": "wgmma", "mma backward": "mma"}
    variant = planted(*fault) if fault else variants.get(group)
    for config, sizes in GROUPS[group]:
        print(config, sizes, flush=True)
        op = setup_dispatcher(config, "cuda", variant)
        inputs = sample_inputs(op.config, sizes, 0)
        op.run(**inputs)
        if group == "gemv":
            op.run(**inputs | {"weight": op.pack(inputs["weight"])})
    print("all calls passed")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
