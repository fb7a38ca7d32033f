// Random bits for each element of a matrix, as a function of its place alone.
//
// Every element has a hash to itself, of seven integer instructions. So no lane needs another's bits, and the
// cost is the same in every layout, transposed or not. Users rely on the values: they must never change.
#pragma once

#include "arch/types.h"

namespace kd {

// The first output of SplitMix64 from this state.
KD_DEVICE u64 split_mix(u64 x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// An element of a random matrix. Moving is linear, so a step that the compiler knows costs one addition.
struct RandomElement {
  u32 counter, salt;

  KD_DEVICE RandomElement moved(int rows, int columns) const {
    return {counter + u32(rows) * 0xc13fa9a9u + u32(columns) * 0x91e10da5u, salt + u32(rows)};
  }
  // The high bits are the well-mixed ones: compare them with a threshold.
  KD_DEVICE u32 bits() const {
    const u32 x = (counter ^ counter >> 16 ^ salt) * 0x21f0aaadu;
    return (x ^ x >> 15) * 0x735a2d97u;
  }
};

// The first element of a seed's matrix number `index`.
KD_DEVICE RandomElement random_matrix(u64 seed, u64 index) {
  const u64 key = split_mix(split_mix(seed) + index);
  return {u32(key), u32(key >> 32)};
}

}  // namespace kd
