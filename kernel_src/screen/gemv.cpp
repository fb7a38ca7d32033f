// GEMV, one weight at a time, each decoded from the file's own bytes. A row is one element of y.
#include "screen/screen.h"

namespace kd::screen {

// In the order of `FORMATS`.
enum {
  k_int8,
  k_q4_0,
  k_q4_1,
  k_q8_0,
  k_q4_k,
  k_q6_k,
  k_q5_0,
  k_q5_1,
  k_q2_k,
  k_q3_k,
  k_q5_k,
  k_iq4_nl,
  k_iq4_xs,
  k_mxfp4
};
KD_CONSTANT(kFormat, 1);
KD_CONSTANT(kBlockLength, 32);
KD_CONSTANT(kBlockBytes, 18);
KD_TYPE(WeightType, u8);
KD_TYPE(XType, f16);
KD_TYPE(YType, f16);
KD_TYPE(WeightScaleType, float);
KD_TYPE(WeightZeroPointType, int);
KD_TYPE(InputScaleType, float);
KD_TYPE(InputZeroPointType, int);

struct Params : Rows {
  const WeightType* weight;
  i64 weight_strides[2];
  const XType* x;
  i64 x_strides[2];
  const YType* y;
  i64 y_strides[2];
  const WeightScaleType* weight_scale;
  i64 weight_scale_stride;
  const WeightZeroPointType* weight_zero_point;
  i64 weight_zero_point_stride;
  const InputScaleType* input_scale;
  i64 input_scale_stride;
  const InputZeroPointType* input_zero_point;
  i64 input_zero_point_stride;
  f64 numbers[4];  // In place of those four, where they are null.
  int outputs, length;
};

// The bytes of one block of a GGUF format.
struct Block {
  const u8* first;
  i64 stride;

  KD_DEVICE int byte(int at) const { return first[at * stride]; }
  KD_DEVICE int bits(int at, int shift, int count) const { return byte(at) >> shift & ((1 << count) - 1); }
  KD_DEVICE float half(int at) const { return to_float(f16{u16(byte(at) | byte(at + 1) << 8)}); }
  // Of weight `i`, where 32 weights share 16 bytes, or 128 weights 32.
  KD_DEVICE int nibble(int at, int i) const { return bits(at + i / 32 * 16 + i % 16, i / 16 % 2 * 4, 4); }
  KD_DEVICE int two_bits(int at, int i) const { return bits(at + i / 128 * 32 + i % 32, i / 32 % 4 * 2, 2); }
};

KD_DEVICE int iq4_value(int code) {
  return i8((code < 8 ? 0xf6eaddcfbfad9881ull : 0x7159453526190d01ull) >> code % 8 * 8);
}

// Weight `i` of its block.
template <int kFormat>
KD_DEVICE float decoded(const Block& block, int i) {
  if constexpr (kFormat == k_q4_0) {
    return block.half(0) * (block.nibble(2, i) - 8);
  } else if constexpr (kFormat == k_q4_1) {
    return block.half(0) * block.nibble(4, i) + block.half(2);
  } else if constexpr (kFormat == k_q8_0) {
    return block.half(0) * i8(block.byte(2 + i));
  } else if constexpr (kFormat == k_q5_0) {
    return block.half(0) * (block.nibble(6, i) + 16 * block.bits(2 + i / 8, i % 8, 1) - 16);
  } else if constexpr (kFormat == k_q5_1) {
    return block.half(0) * (block.nibble(8, i) + 16 * block.bits(4 + i / 8, i % 8, 1)) + block.half(2);
  } else if constexpr (kFormat == k_iq4_nl) {
    return block.half(0) * iq4_value(block.nibble(2, i));
  } else if constexpr (kFormat == k_iq4_xs) {
    const int scale = block.bits(4 + i / 64, i / 32 % 2 * 4, 4) | block.bits(2 + i / 128, i / 32 % 4 * 2, 2)
                                                                      << 4;
    return block.half(0) * (scale - 32) * iq4_value(block.nibble(8, i));
  } else if constexpr (kFormat == k_mxfp4) {
    const int code = block.nibble(1, i), size = 0xc8643210u >> code % 8 * 4 & 15;
    const f64 scale = bit_cast<f64>(u64(block.byte(0) - 128 + 1023) << 52);
    return float(scale * (code < 8 ? size : -size));
  } else if constexpr (kFormat == k_q2_k) {
    return block.half(80) * block.bits(i / 16, 0, 4) * block.two_bits(16, i) -
           block.half(82) * block.bits(i / 16, 4, 4);
  } else if constexpr (kFormat == k_q3_k) {
    const int group = i / 16, code = block.two_bits(32, i) | block.bits(i % 32, i / 32, 1) << 2;
    const int scale =
        block.bits(96 + group % 8, group / 8 * 4, 4) | block.bits(104 + group % 4, group / 4 * 2, 2) << 4;
    return block.half(108) * (scale - 32) * (code - 4);
  } else if constexpr (kFormat == k_q4_k || kFormat == k_q5_k) {
    const int group = i / 32;
    const auto factor = [&](int low, int shift) {
      if (group < 4) return block.bits(low + group, 0, 6);
      return block.bits(8 + group, shift, 4) | block.bits(low + group - 4, 6, 2) << 4;
    };
    const int fifth = kFormat == k_q5_k ? block.bits(16 + i % 32, group, 1) : 0;
    const int code = block.bits(kBlockBytes - 128 + i / 64 * 32 + i % 32, group % 2 * 4, 4) | fifth << 4;
    return block.half(0) * factor(4, 0) * code - block.half(2) * factor(8, 4);
  } else {
    static_assert(kFormat == k_q6_k || kFormat == k_int8, "this format has no plain decoder");
    const int low = block.bits(i / 128 * 64 + i % 64, i / 64 % 2 * 4, 4);
    const int high = block.two_bits(128, i);
    return block.half(208) * i8(block.byte(192 + i / 16)) * ((low | high << 4) - 32);
  }
}

template <class T>
KD_DEVICE float number_or(const T* tensor, i64 at, f64 number) {
  return tensor ? widened(tensor[at]) : float(number);
}

KD_DEVICE float gemv_distance(const Params& p, i64 vector, i64 row) {
  const float weight_zero = number_or(p.weight_zero_point, row * p.weight_zero_point_stride, p.numbers[1]);
  const float input_zero = number_or(p.input_zero_point, vector * p.input_zero_point_stride, p.numbers[3]);
  const auto* weights = p.weight + row * p.weight_strides[0];
  const i64 stride = p.weight_strides[1];
  float sum = 0.f, size = 0.f;
  for (int k = member(); k < p.length; k += kTeam) {
    const Block block = {reinterpret_cast<const u8*>(weights) + k / kBlockLength * stride * kBlockBytes,
                         stride};
    const float weight =
        kFormat == k_int8 ? weights[k * stride] - weight_zero : decoded<kFormat>(block, k % kBlockLength);
    const float term = weight * (widened(p.x[vector * p.x_strides[0] + k * p.x_strides[1]]) - input_zero);
    sum += term;
    size += abs(term);
  }
  const float scale = number_or(p.weight_scale, row * p.weight_scale_stride, p.numbers[0]) *
                      number_or(p.input_scale, vector * p.input_scale_stride, p.numbers[2]);
  sum = team_sum(sum);
  const float want = (abs(sum) < infinity() ? sum : sum * 0.f) * scale;  // The op turns infinity into NaN.
  const float usual = 0x1p-22f * team_sum(size) * abs(scale);
  return relative(excess(p.y[vector * p.y_strides[0] + row * p.y_strides[1]], want), usual);
}

KD_KERNEL(screen_gemv) {
  screen_rows(p, [&](i64 row, bool) { return gemv_distance(p, row / p.outputs, row % p.outputs); });
}

}  // namespace kd::screen
