// What the tiled kernels take from their plan.
#pragma once

#include "fmha/common/mod_tensors.h"
#include "fmha/common/outputs.h"
#include "fmha/common/queries.h"
#include "fmha/common/sequences.h"

namespace kd::fmha {

KD_CONSTANT(kBlockN, 64);          // The keys of a tile.
KD_CONSTANT(kGroupedRows, false);  // See work.h.
KD_CONSTANT(kCanSplit, false);     // See work.h. It is so for decoding.
KD_CONSTANT(kPaged, false);
KD_CONSTANT(kColumnMajorV, false);
KD_CONSTANT(kSoftcap, false);
KD_CONSTANT(kWideSoftcap, false);
KD_CONSTANT(kAlibi, false);
KD_CONSTANT(kDropout, false);
KD_CONSTANT(kFp8Cache, false);
KD_CONSTANT(kHasBias, false);
KD_TYPE(Bias, u8);  // A boolean one, or else the type of its terms.

// See dropout.h. Only a kernel with dropout has these params.
struct WithDropout : Sequences {
  const u64* seed_tensor;  // Null where the seed is a number.
  u64 seed;                // 0 where it is a tensor.
  u32 dropout_threshold;
  float dropout_factor;
};

// Only a kernel with an fp8 cache has these.
struct WithScales : Either<kDropout, WithDropout, Sequences> {
  const float *k_scales, *v_scales;  // For each KV head. Where one is null, the number below counts.
  i64 k_scales_stride, v_scales_stride;
  float k_scale, v_scale;
};

using Stored = Either<kFp8Cache, fp8, Element>;  // The type of K and V in global memory.

struct Problem : Outputs,
                 WithModTensors<Either<kFp8Cache, WithScales, Either<kDropout, WithDropout, Sequences>>> {
  const Element* q;
  const Stored *k, *v;
  i64 q_strides[4], k_strides[4], v_strides[4];
  int q_aligned, k_aligned, v_aligned;  // As in GlobalTile.
  // The order of the work items: see `find_work`. `group` query heads share a KV head.
  int tiles, whole_sections;
  Divisor heads, group, section_items, section_heads, last_section_heads;
  const Scale* scale;
  // Factors for a product Q K^T: to a logit or a power of two, or first to the argument of the softcap.
  float to_logit, to_exponent, softcap_exponent;
  float slope_factor;  // From ALiBi's slopes to the units of a score.
  const Bias* bias;
  i64 bias_strides[4];
  const void* slopes;
  i64 slopes_strides[2];
  const void* sinks;  // Null where there are none.
  i64 sinks_stride;
  int bias_aligned, float_slopes, float_sinks;
  // With split keys, the parts of a row, each kDimV floats, and their denominators. A tile's rows follow each
  // other. Where the host fixes `splits`, the strides lead to a KV head's token.
  Divisor splits;
  float *parts, *denominators;
  i64 part_strides[3];
};

}  // namespace kd::fmha
