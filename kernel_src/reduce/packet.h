// A packet is 16 bytes of a row. Its position is the index of its first element.
#pragma once

#include "arch/streaming.h"
#include "reduce/params.h"

namespace rows {

using Packet = Vec<u32, 4>;
constexpr int kWidth = sizeof(Packet) / sizeof(Element);
using Word = Vec<Element, kWidth / 4>;

template <class T = Element>
KD_DEVICE float element(const Packet& packet, int e) {
  if constexpr (kSame<T, float>) {
    return bit_cast<float>(packet[e]);
  } else {
    return unpack2<T>(packet[e / 2])[e % 2];
  }
}

template <class T = Element>
KD_DEVICE Packet pack(const float* values) {
  Packet packet;
  KD_UNROLL
  for (int word = 0; word < 4; ++word) {
    if constexpr (kSame<T, float>) {
      packet[word] = bit_cast<u32>(values[word]);
    } else {
      packet[word] = pack2<T>(values[2 * word], values[2 * word + 1]);
    }
  }
  return packet;
}

// The first word leaves, and `last` comes in.
KD_DEVICE Packet rotated(const Packet& packet, u32 last) { return {{packet[1], packet[2], packet[3], last}}; }

// From a multiple of 4 bytes.
KD_DEVICE Packet load_words(const void* address) {
  const u32* words = static_cast<const u32*>(address);
  return {{words[0], words[1], words[2], words[3]}};
}

// From 2 bytes past a multiple of 4. It reads nothing outside the packet.
KD_DEVICE Packet load_across_words(const void* address) {
  const u16* halves = static_cast<const u16*>(address);
  const u32 a = load<u32>(halves + 1), b = load<u32>(halves + 3), c = load<u32>(halves + 5);
  return {{halves[0] | a << 16, a >> 16 | b << 16, b >> 16 | c << 16, c >> 16 | u32(halves[7]) << 16}};
}

// The values that go with one packet or one edge, from a vector of another type than Element.
template <int N, class T>
KD_DEVICE void read_floats(float (&values)[N], const T* first, i64 stride) {
  using Values = Vec<T, N>;
  if (kAligned || (stride == 1 && reinterpret_cast<u64>(first) % alignof(Values) == 0)) {
    const auto wide = load<Values>(first);
    KD_UNROLL
    for (int e = 0; e < N; ++e) values[e] = to_float(wide[e]);
  } else {
    KD_UNROLL
    for (int e = 0; e < N; ++e) values[e] = to_float(first[e * stride]);
  }
}

// The packets of one thread: `count` of them, `step` elements apart.
struct Run {
  int first, step, count;

  KD_DEVICE int position(int k) const { return first + k * step; }
};

// One row of one tensor.
template <class T>
struct Span {
  T* start;
  i64 stride;

  KD_DEVICE T& operator[](int index) const { return start[index * stride]; }

  // How many elements come before the first packet that one access can move.
  KD_DEVICE int head() const {
    return kAligned || stride != 1 ? 0 : (0 - reinterpret_cast<u64>(start)) % sizeof(Packet) / sizeof(T);
  }
  KD_DEVICE bool is_wide(const Run& run) const {
    return kAligned || (stride == 1 && reinterpret_cast<u64>(start + run.first) % sizeof(Packet) == 0);
  }

  // Packets `from` and up, as far as the run has them. All loads are issued before any is waited for.
  template <int N>
  KD_DEVICE void read(Packet (&packets)[N], const Run& run, int from) const {
    if (is_wide(run)) {
      KD_UNROLL
      for (int k = 0; k < N; ++k) {
        if (from + k < run.count) packets[k] = load_streaming<Packet>(start + run.position(from + k));
      }
    } else if (from < run.count) {
      // Repeating the last packet needs no branch, which would hold the next loads back.
      int positions[N];
      KD_UNROLL
      for (int k = 0; k < N; ++k) positions[k] = run.position(min(from + k, run.count - 1));
      if (stride != 1) {
        read_strided(packets, positions);
      } else if (kWidth == 4 || reinterpret_cast<u64>(start + run.first) % 4 == 0) {
        KD_UNROLL
        for (int k = 0; k < N; ++k) packets[k] = load_words(start + positions[k]);
      } else {
        KD_UNROLL
        for (int k = 0; k < N; ++k) packets[k] = load_across_words(start + positions[k]);
      }
    }
  }

  KD_DEVICE void write(int position, const Packet& packet, bool wide) const {
    if (kAligned || wide) {
      store_streaming(start + position, packet);
    } else {
      write_strided(position, packet);
    }
  }

 private:
  // Real loops over the words, so that these rare paths cost the others no registers.
  KD_DEVICE void write_strided(int position, Packet packet) const {
    KD_NO_UNROLL
    for (int index = position; index < position + kWidth; index += kWidth / 4) {
      const auto word = bit_cast<Word>(packet[0]);
      KD_UNROLL
      for (int e = 0; e < kWidth / 4; ++e) (*this)[index + e] = word[e];
      packet = rotated(packet, 0);
    }
  }

  template <int N>
  KD_DEVICE void read_strided(Packet (&packets)[N], const int (&positions)[N]) const {
    KD_UNROLL
    for (int k = 0; k < N; ++k) packets[k] = {};
    KD_NO_UNROLL
    for (int offset = 0; offset < kWidth; offset += kWidth / 4) {
      KD_UNROLL
      for (int k = 0; k < N; ++k) {
        Word word;
        KD_UNROLL
        for (int e = 0; e < kWidth / 4; ++e) word[e] = (*this)[positions[k] + offset + e];
        packets[k] = rotated(packets[k], bit_cast<u32>(word));
      }
    }
  }
};

}  // namespace rows
