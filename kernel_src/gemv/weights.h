// A wave's weights for one unit of one tile of 16 rows. `start` sets the loads going; after `finish`, a lane
// has `values(slot, quarter, word)` and `factors[slot]` for the rows and quarters that `Thin` gives it.
#pragma once

#include "gemv/inputs.h"

namespace kd::gemv {

// The groups of a batch whose sums end up in this lane's columns.
constexpr int kOwnGroups = kVectors > Thin::kRun ? kVectors : Thin::kRun;
KD_DEVICE int first_own_group() { return Thin::first_column() / kOwnGroups * kOwnGroups; }

// Straight to registers.
template <class F>
class PackedWeights {
 public:
  typename F::template Factors<kOwnGroups> factors[Thin::kRows];

  static KD_DEVICE void prefetch(const Params& p, int tile, int unit) {
    prefetch_range(at(p, tile, unit), kUnitBytes<F>);
  }

  KD_DEVICE void start(const Params& p, int tile, int unit, u8*) {
    const u8* bytes = at(p, tile, unit);
    KD_UNROLL
    for (int slot = 0; slot < Thin::kRows; ++slot) {
      KD_UNROLL
      for (int q = 0; q < Thin::kQuarters; ++q)
        cells_[slot][q] = Cell<F>::read(bytes, Thin::row(0), Thin::quarter(q), 8 * slot);
      factors[slot] = factors[slot].from_packed(bytes + kCodeBytes<F>, Thin::row(slot), first_own_group());
    }
  }
  KD_DEVICE void finish(const Params&) {}
  KD_DEVICE Thin::Quarter values(int slot, int quarter, int i) const {
    return cells_[slot][quarter].template values<Product::Term>(i);
  }

 private:
  static KD_DEVICE const u8* at(const Params& p, int tile, int unit) {
    return p.weight + (i64(tile) * p.units + unit) * kUnitBytes<F>;
  }

  Cell<F> cells_[Thin::kRows][Thin::kQuarters];
};

// Through shared memory, in the aligned 16-byte chunks that cover each row's unit, wherever that starts.
template <class F>
class RawWeights {
 public:
  typename F::template Factors<kOwnGroups> factors[Thin::kRows];

  static KD_DEVICE void prefetch(const Params& p, int tile, int unit) {
    if constexpr (kAlignedUnits) {  // A prefetch takes whole, aligned chunks.
      if ((unit + 1) * F::kRawBytes > p.row_bytes) return;
      KD_NO_UNROLL
      for (int row = tile * kTileRows; row < min((tile + 1) * kTileRows, p.rows); ++row)
        prefetch_range(p.weight + row * p.weight_stride + unit * F::kRawBytes, F::kRawBytes);
    }
  }

  KD_DEVICE void start(const Params& p, int tile, int unit, u8* stage) {
    const int done = unit * F::kRawBytes, left = p.row_bytes - done;
    const auto row_at = [&](int row) {
      return p.weight + min(tile * kTileRows + row, p.rows - 1) * p.weight_stride;
    };
    KD_UNROLL
    for (int round = 0; round < kTileRows * kRowLanes / kWaveSize; ++round) {
      const int row = (round * kWaveSize + lane_id()) / kRowLanes;
      copy_row(stage + row * kRawPitch, row_at(row) + done, done, left);
    }
    KD_UNROLL
    for (int slot = 0; slot < Thin::kRows; ++slot) {
      rows_[slot] = {stage + Thin::row(slot) * kRawPitch, misalignment(row_at(Thin::row(slot)) + done),
                     kAlignedUnits};
    }
  }

  // The caller has waited for the copies.
  KD_DEVICE void finish(const Params& p) {
    flip_ = kSame<F, Int8> ? p.weight_flip : 0;
    KD_UNROLL
    for (int slot = 0; slot < Thin::kRows; ++slot)
      factors[slot] = factors[slot].from_raw(rows_[slot], first_own_group());
  }
  KD_DEVICE Thin::Quarter values(int slot, int quarter, int i) const {
    return interleaved_values<F, Product::Term>(F::raw_codes(rows_[slot], Thin::quarter(quarter), i) ^ flip_);
  }

 private:
  // A shift of up to 15 bytes, and the word that `RawRow::word` reads past its last byte.
  static constexpr int kChunks =
      kAlignedUnits ? F::kRawBytes / 16 : ((15 + F::kRawBytes) / 4 * 4 + 4 + 15) / 16;
  static_assert(kChunks * 16 <= kRawPitch);
  // The lanes that copy one row: about half as many as it has chunks, or all where that comes out even.
  static constexpr int kRowLanes = kChunks == 16 ? 16 : kChunks > 12 ? 8 : 4;

  static KD_DEVICE int misalignment(const u8* address) {
    return kAlignedUnits ? 0 : int(reinterpret_cast<u64>(address) % 16);
  }

  // This lane's chunks of the unit at `from`. The row has `done` bytes before it, and `left` from it on.
  static KD_DEVICE void copy_row(u8* to, const u8* from, int done, int left) {
    const int shift = misalignment(from), first = lane_id() % kRowLanes * 16;
    const u8* aligned = from - shift;
    if ((kAlignedUnits || done >= shift) && left + shift >= kChunks * 16) {
      KD_UNROLL
      for (int at = 0; at < kChunks * 16; at += kRowLanes * 16) {
        if (at + first < kChunks * 16) copy_async(to + first + at, aligned + first + at);
      }
      return;
    }
    // Nothing outside the row is read; zeros take its place.
    KD_NO_UNROLL
    for (int at = first; at < kChunks * 16; at += kRowLanes * 16) {
      const int valid = clamp(left + shift - at, 0, 16);
      if ((kAlignedUnits || done + at >= shift) && valid % 16 == 0) {
        copy_async(to + at, aligned + (valid ? at : 0), valid);
      } else {
        KD_NO_UNROLL
        for (int b = 0; b < 16; ++b) to[at + b] = done + at + b >= shift && b < valid ? aligned[at + b] : 0;
      }
    }
  }

  RawRow rows_[Thin::kRows];
  u32 flip_;
};

template <class F>
using WeightsOf = Either<kPacked, PackedWeights<F>, RawWeights<F>>;
using Weights = WeightsOf<Format>;

}  // namespace kd::gemv
