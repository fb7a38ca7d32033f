// A thread's share of one row.
//
// A row is cut into `slices`, one for each block, and `lanes` threads take turns at a slice's packets. Where
// that is fewer than kThreads, a block serves several rows. Packets start on the output's multiples of 16
// bytes, so that odd lengths and misaligned views lose wide accesses only at a row's two ends.
#pragma once

#include "reduce/packet.h"
#include "reduce/team.h"

namespace rows {

constexpr bool kHeld = kInRegisters || kInShared;

// `Params::stage` of a launch that runs all the stages.
constexpr int kEveryStage = -1;

class Row {
 public:
  KD_DEVICE explicit Row(const Params& params) : p(params) {
    locate();
    if constexpr (kClustered) {
      if (thread_id() < kStages) {
        open_mailbox(mailbox(thread_id()), stage_reductions(thread_id()) * kCluster * kWaves * sizeof(float));
      }
      announce_block();
    }
    await_previous_launch();
    allow_next_launch();
    if constexpr (kInRegisters) fill_registers();
    if constexpr (kInShared) fill_shared();
  }

  // Turns the identities in `totals` into the results of a stage's reductions, the first of which is kFirst.
  // kReads has a bit for each operand that `terms` uses. False means that a later launch goes on from here.
  template <int kStage, int kFirst, u32 kReads, int N, class Terms, class Combine>
  KD_DEVICE bool reduce(float (&totals)[N], Terms terms, Combine combine) {
    float identities[N];
    KD_UNROLL
    for (int r = 0; r < N; ++r) identities[r] = totals[r];

    if (!kHeld && kStage < p.stage) {
      combine_partials<kFirst>(totals, combine);
    } else {
      visit<kReads>([&](int position, const Packet* packets) {
        accumulate<kReads>(totals, identities, position, packets, terms, combine);
      });
    }

    if constexpr (kClustered) {
      combine_cluster<kStage, kFirst>(totals, identities, slice_, combine);
    } else {
      combine_threads<kFirst>(totals, lanes(), combine);
    }

    const bool ends_launch = !kHeld && kStage == p.stage;
    KD_UNROLL
    for (int r = 0; r < N; ++r) {
      if (ends_launch && thread_id() == 0) partials(kFirst + r)[slice_] = totals[r];
    }
    return !ends_launch;
  }

  template <u32 kReads, class Function>
  KD_DEVICE void write_elements(Function function) {
    visit<kReads>([&](int position, const Packet* packets) {
      float results[kWidth];
      KD_UNROLL
      for (int e = 0; e < kWidth; ++e) results[e] = function(operands<kReads>(packets, e).values);
      output_.write(position, pack(results));
    });
  }

  KD_DEVICE void write_value(float value) {
    if (row_ < p.rows && slice_ == 0 && lane() == 0) *output_.start = from_float<Element>(value);
  }

 private:
  struct Operands {
    float values[kOperands];
  };

  KD_DEVICE int lanes() const { return kClustered ? kThreads : 1 << p.lanes_log2; }
  KD_DEVICE int lane() const { return thread_id() & (lanes() - 1); }
  KD_DEVICE int position(int k) const { return first_ + k * (kWidth * lanes()); }
  KD_DEVICE float* partials(int reduction) const {
    return p.partials + (i64(row_) * kReductions + reduction) * p.partial_slices;
  }

  // A thread reads back only what it wrote itself, so these need no barrier.
  static KD_DEVICE Packet* shared_packet(int k, int tensor) {
    return reinterpret_cast<Packet*>(shared_memory() + kExchangeBytes) + (k * kTensors + tensor) * kThreads +
           thread_id();
  }

  KD_DEVICE void locate() {
    // Every other launch runs backwards, and so starts with what the one before left in the cache.
    const bool backwards = !kHeld && p.stage != kEveryStage && p.stage % 2;
    const int block = backwards ? grid_x() - 1 - block_x() : block_x();
    const int group = kHeld ? u32(block) / kCluster : p.slices.divide(block);
    slice_ = block - group * (kHeld ? kCluster : p.slices.value);
    row_ = kClustered ? group : group * (kThreads >> p.lanes_log2) + (thread_id() >> p.lanes_log2);

    static_assert(kAxes == 3);
    const int outer = p.inner_rows.divide(row_), outermost = p.middle_rows.divide(outer);
    const int middle = outer - outermost * p.middle_rows.value, inner = row_ - outer * p.inner_rows.value;
    const auto offset = [&](int view) {
      const int at = view * (kAxes + 1);
      return u32(outermost) * p.strides[at] + u32(middle) * p.strides[at + 1] +
             u32(inner) * p.strides[at + 2];
    };
    KD_UNROLL
    for (int i = 0; i < kOperands; ++i) {
      inputs_[i] = {input(p, i) + (i < kTensors ? offset(i) : 0), p.strides[i * (kAxes + 1) + kAxes],
                    p.length};
    }
    output_ = {p.output + offset(kOperands), p.strides[kOperands * (kAxes + 1) + kAxes], p.length};

    const int start = slice_ * p.slice_length - (kPerElement ? output_.lead() : inputs_[0].lead());
    first_ = start + lane() * kWidth;
    end_ = row_ < p.rows ? min(start + p.slice_length, p.length) : first_;
  }

  KD_DEVICE void fill_registers() {
    KD_UNROLL
    for (int k = 0; k < kPackets; ++k) {
      KD_UNROLL
      for (int i = 0; i < kTensors; ++i) {
        if (position(k) < end_) held_[k][i] = inputs_[i].read<Caching(kLoadCaching)>(position(k));
      }
    }
  }

  KD_DEVICE void fill_shared() {
    // First everything that needs no waiting, so that it is under way while the rest is gathered.
    bool remaining = !kHasAsyncCopy;
    for (int k = 0; kHasAsyncCopy && position(k) < end_; ++k) {
      KD_UNROLL
      for (int i = 0; i < kTensors; ++i) {
        if (inputs_[i].is_wide(position(k))) {
          copy_async(shared_packet(k, i), inputs_[i].start + position(k));
        } else {
          remaining = true;
        }
      }
    }
    commit_copies();
    for (int batch = 0; remaining && position(batch) < end_; batch += kBatch) {
      KD_UNROLL
      for (int i = 0; i < kTensors; ++i) {
        const auto is_missing = [&](int k) {
          return position(k) < end_ && !(kHasAsyncCopy && inputs_[i].is_wide(position(k)));
        };
        Packet packets[kBatch];
        KD_UNROLL
        for (int k = 0; k < kBatch; ++k) {
          if (is_missing(batch + k)) packets[k] = inputs_[i].read<Caching::kNormal>(position(batch + k));
        }
        KD_UNROLL
        for (int k = 0; k < kBatch; ++k) {
          if (is_missing(batch + k)) *shared_packet(batch + k, i) = packets[k];
        }
      }
    }
    wait_copies<0>();
  }

  // What the row's blocks found in an earlier launch.
  template <int kFirst, int N, class Combine>
  KD_DEVICE void combine_partials(float (&totals)[N], Combine combine) const {
    for (int slice = thread_id(); slice < p.partial_slices; slice += kThreads) {
      KD_UNROLL
      for (int r = 0; r < N; ++r) totals[r] = combine(r, totals[r], partials(kFirst + r)[slice]);
    }
  }

  // Calls `body` for each of this thread's positions, with the packets of the operands in kReads.
  template <u32 kReads, class Body>
  KD_DEVICE void visit(Body body) {
    if constexpr (kInRegisters) {
      KD_UNROLL
      for (int batch = 0; batch < kPackets; batch += kBatch) visit_batch<kReads>(batch, body);
    } else {
      KD_NO_UNROLL
      for (int batch = 0; position(batch) < end_; batch += kBatch) visit_batch<kReads>(batch, body);
    }
  }

  template <u32 kReads, class Body>
  KD_DEVICE void visit_batch(int batch, Body body) {
    const auto exists = [&](int k) { return (!kInRegisters || k < kPackets) && position(k) < end_; };
    Packet packets[kBatch][kOperands];
    KD_UNROLL
    for (int k = 0; k < kBatch; ++k) {
      KD_UNROLL
      for (int i = kHeld ? kTensors : 0; i < kOperands; ++i) {
        if (kReads >> i & 1 && exists(batch + k)) {
          packets[k][i] = inputs_[i].read<Caching::kNormal>(position(batch + k));
        }
      }
    }
    KD_UNROLL
    for (int k = 0; k < kBatch; ++k) {
      if (!exists(batch + k)) break;
      KD_UNROLL
      for (int i = 0; kHeld && i < kTensors; ++i) {
        if (kReads >> i & 1)
          packets[k][i] = kInRegisters ? held_[batch + k][i] : *shared_packet(batch + k, i);
      }
      body(position(batch + k), packets[k]);
    }
  }

  template <u32 kReads>
  static KD_DEVICE Operands operands(const Packet* packets, int e) {
    Operands result;
    KD_UNROLL
    for (int i = 0; i < kOperands; ++i) result.values[i] = kReads >> i & 1 ? element(packets[i], e) : 0.f;
    return result;
  }

  template <u32 kReads, int N, class Terms, class Combine>
  KD_DEVICE void accumulate(float (&totals)[N], const float (&identities)[N], int position,
                            const Packet* packets, Terms terms, Combine combine) const {
    float values[kWidth][N];
    KD_UNROLL
    for (int e = 0; e < kWidth; ++e) terms(operands<kReads>(packets, e).values, values[e]);
    KD_UNROLL
    for (int r = 0; r < N; ++r) {
      if (!is_whole(position, p.length)) {
        KD_UNROLL
        for (int e = 0; e < kWidth; ++e) {
          if (!is_inside(position + e, p.length)) values[e][r] = identities[r];
        }
      }
      // A packet's own total first: that keeps the chains of roundings short.
      float total = values[0][r];
      KD_UNROLL
      for (int e = 1; e < kWidth; ++e) total = combine(r, total, values[e][r]);
      totals[r] = combine(r, totals[r], total);
    }
  }

  const Params& p;
  int row_, slice_;
  int first_, end_;  // This thread's first position, and the end of the slice.
  Span<const Element> inputs_[kOperands];
  Span<Element> output_;
  Packet held_[kPackets][kTensors];
};

}  // namespace rows
