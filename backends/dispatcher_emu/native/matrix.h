// What the matrix instructions of a wave share with those of a warpgroup.
#pragma once

#include <stdint.h>

namespace emu {

// For element e of lane l, `a` gives (i, k), `b` gives (j, k) and `d` gives (i, j).
struct Place {
  int first, second;
};

struct Mma16x8x16 {
  static constexpr int kM = 16, kN = 8, kK = 16, kLanes = 32, kCopies = 1;
  static Place a(int l, int e) { return {l / 4 + e / 2 % 2 * 8, l % 4 * 2 + e % 2 + e / 4 * 8}; }
  static Place b(int l, int e) { return {l / 4, l % 4 * 2 + e % 2 + e / 2 * 8}; }
  static Place d(int l, int e) { return {l / 4 + e / 2 * 8, l % 4 * 2 + e % 2}; }
};

// A lane's `word` at a matrix instruction.
enum Operands : unsigned { kHalves, kBfloats, kBytes };

void widen(float* values, const uint16_t* bits, int count, bool is_bf16, bool flush);

}  // namespace emu
