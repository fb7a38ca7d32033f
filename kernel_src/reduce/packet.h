// A packet is 16 bytes of a row. Its position is the index of its first element, and may lie before the row.
#pragma once

#include "arch/arch.h"
#include "arch/streaming.h"

namespace rows {

using namespace kd;

using Packet = Vec<u32, 4>;
constexpr int kWidth = sizeof(Packet) / sizeof(Element);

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

KD_DEVICE bool is_inside(int index, int length) { return u32(index) < u32(length); }
KD_DEVICE bool is_whole(int position, int length) {
  return kAligned || (position >= 0 && position + kWidth <= length);
}

// One row of one tensor.
template <class T>
struct Span {
  T* start;
  i64 stride;
  int length;

  // Elements between the last multiple of 16 bytes and the start.
  KD_DEVICE int lead() const { return kAligned ? 0 : reinterpret_cast<u64>(start) / sizeof(T) % kWidth; }

  // Whether one access can move the packet.
  KD_DEVICE bool is_wide(int position) const {
    return kAligned || (is_whole(position, length) && stride == 1 && (lead() + position) % kWidth == 0);
  }

  // Elements outside the row are zero.
  KD_DEVICE Packet gather(int position) const {
    Vec<Element, kWidth> values = {};
    if (is_whole(position, length) && stride == 1) {
      KD_UNROLL
      for (int e = 0; e < kWidth; ++e) values[e] = (start + position)[e];
    } else {
      const T* address = start + position * stride;
      KD_UNROLL
      for (int e = 0; e < kWidth; ++e, address += stride) {
        if (is_inside(position + e, length)) values[e] = *address;
      }
    }
    return bit_cast<Packet>(values);
  }

  template <Caching kCaching>
  KD_DEVICE Packet read(int position) const {
    return is_wide(position) ? load_streaming<Packet, kCaching>(start + position) : gather(position);
  }

  KD_DEVICE void write(int position, const Packet& packet) const {
    if (is_wide(position)) return store_streaming<Caching(kStoreCaching)>(start + position, packet);
    const auto values = bit_cast<Vec<Element, kWidth>>(packet);
    T* address = start + position * stride;
    KD_UNROLL
    for (int e = 0; e < kWidth; ++e, address += stride) {
      if (is_inside(position + e, length)) *address = values[e];
    }
  }
};

}  // namespace rows
