// A thread's share of one row.
//
// The packets of a row start on the first output's multiples of 16 bytes. They are cut into `slices`, one for
// each block, and `lanes` threads take turns at a slice. Where that is fewer than kThreads, a block serves
// several rows. The few elements before and after the packets are the edges, which the first slice takes one
// by one.
#pragma once

#include "arch/hints.h"
#include "reduce/function.h"
#include "reduce/team.h"

namespace rows {

constexpr bool kHeld = kInRegisters || kInShared;

// The operands of type Element.
constexpr int kPlain = kOperands - kMixed;

constexpr int kCopyBatch = 4;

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
    if constexpr (kHeld) hold();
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
      const auto add = [&](float (&sums)[N], const float* operands) {
        float values[N];
        terms(operands, values);
        KD_UNROLL
        for (int r = 0; r < N; ++r) sums[r] = combine(r, sums[r], values[r]);
      };
      visit_packets<kReads>([&](int, const Operands& operands) {
        // A packet's own total first: that keeps the chains of roundings short.
        float own[N];
        terms(operands[0], own);
        KD_UNROLL
        for (int e = 1; e < kWidth; ++e) add(own, operands[e]);
        KD_UNROLL
        for (int r = 0; r < N; ++r) totals[r] = combine(r, totals[r], own[r]);
      });
      visit_edges<kReads>([&](int, const float* operands) { add(totals, operands); });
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
    visit_packets<kReads>([&](int position, const Operands& operands) {
      float results[kWidth][kOutputs];
      KD_UNROLL
      for (int e = 0; e < kWidth; ++e) function(operands[e], results[e]);
      KD_UNROLL
      for (int o = 0; o < kPerElement; ++o) {
        float values[kWidth];
        KD_UNROLL
        for (int e = 0; e < kWidth; ++e) values[e] = results[e][o];
        outputs_[o].write(position, pack(values), o ? outputs_[o].is_wide(run_) : outputs_[0].stride == 1);
      }
    });
    visit_edges<kReads>([&](int index, const float* operands) {
      float results[kOutputs];
      function(operands, results);
      KD_UNROLL
      for (int o = 0; o < kPerElement; ++o) outputs_[o][index] = from_float<Element>(results[o]);
    });
  }

  template <int kOutput>
  KD_DEVICE void write_value(float value) {
    if (row_ < p.rows && slice_ == 0 && lane() == 0) *outputs_[kOutput].start = from_float<Element>(value);
  }

  // For an output whose rows have room for N floats.
  template <int N>
  KD_DEVICE void write_floats(const float (&values)[N]) {
    if (row_ >= p.rows || slice_ != 0 || lane() != 0) return;
    KD_UNROLL
    for (int i = 0; i < N; ++i) reinterpret_cast<float*>(outputs_[0].start)[i] = values[i];
  }

 private:
  using Operands = float[kWidth][kOperands];

  KD_DEVICE int lanes() const { return kClustered ? kThreads : 1 << p.lanes_log2; }
  KD_DEVICE int lane() const { return thread_id() & (lanes() - 1); }
  KD_DEVICE float* partials(int reduction) const {
    return p.partials + (i64(row_) * kReductions + reduction) * p.partial_slices;
  }

  KD_DEVICE i64 stride(int view) const { return p.strides[view * (kAxes + 1) + kAxes]; }
  KD_DEVICE int edge_index(int edge) const { return edge < head_ ? edge : edge + p.length - edges_; }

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
    for (int i = 0; i < kPlain; ++i) {
      inputs_[i] = {i < kTensors ? pinned(input(p, i) + offset(i)) : input(p, i), stride(i)};
    }
    KD_UNROLL
    for (int o = 0; o < kOutputs; ++o) {
      outputs_[o] = {pinned(output(p, o) + offset(kOperands + o)), stride(kOperands + o)};
    }

    const int length = row_ < p.rows ? p.length : 0;
    head_ = kAligned ? 0 : min(kPerElement ? outputs_[0].head() : inputs_[0].head(), length);
    const int packets = u32(length - head_) / kWidth, before = slice_ * p.slice_packets + lane();
    const int count = (min(packets - before, p.slice_packets - lane()) + lanes() - 1) >> p.lanes_log2;
    run_ = {pinned(head_ + before * kWidth), lanes() * kWidth, pinned(count)};
    edges_ = kAligned ? 0 : pinned(slice_ == 0 ? length - packets * kWidth : 0);
  }

  // Fetches this thread's share of the tensors, with as much under way at once as possible.
  KD_DEVICE void hold() {
    KD_UNROLL
    for (int i = 0; i < kTensors; ++i) {
      if constexpr (kInRegisters) {
        inputs_[i].read(held_[i], run_, 0);
      } else {
        copy_to_shared(i);
      }
    }
    KD_UNROLL
    for (int i = 0; i < kTensors; ++i) {
      if (lane() < edges_) first_edge_[i] = to_float(inputs_[i][edge_index(lane())]);
    }
    if constexpr (kInShared) {
      commit_copies();
      wait_copies<0>();
    }
  }

  KD_DEVICE void copy_to_shared(int tensor) {
    const Span<const Element>& span = inputs_[tensor];
    if (kHasAsyncCopy && span.is_wide(run_)) {
      KD_NO_UNROLL
      for (int k = 0; k < run_.count; ++k)
        copy_async(shared_packet(k, tensor), span.start + run_.position(k));
      return;
    }
    KD_NO_UNROLL
    for (int batch = 0; batch < run_.count; batch += kCopyBatch) {
      Packet packets[kCopyBatch];
      span.read(packets, run_, batch);
      KD_UNROLL
      for (int k = 0; k < kCopyBatch; ++k) {
        if (batch + k < run_.count) *shared_packet(batch + k, tensor) = packets[k];
      }
    }
  }

  // What the row's blocks found in an earlier launch.
  template <int kFirst, int N, class Combine>
  KD_DEVICE void combine_partials(float (&totals)[N], Combine combine) const {
    for (int slice = thread_id(); slice < p.partial_slices; slice += kThreads) {
      KD_UNROLL
      for (int r = 0; r < N; ++r) totals[r] = combine(r, totals[r], partials(kFirst + r)[slice]);
    }
  }

  // Calls `body` for each of this thread's positions, with the values of the operands in kReads.
  template <u32 kReads, class Body>
  KD_DEVICE void visit_packets(Body body) {
    if constexpr (kInRegisters) {
      KD_UNROLL
      for (int batch = 0; batch < kPackets; batch += kBatch) visit_batch<kReads>(batch, body);
    } else {
      KD_NO_UNROLL
      for (int batch = 0; batch < run_.count; batch += kBatch) visit_batch<kReads>(batch, body);
    }
  }

  template <u32 kReads, class Body>
  KD_DEVICE void visit_batch(int batch, Body body) {
    Packet packets[kPlain][kBatch];
    KD_UNROLL
    for (int i = kHeld ? kTensors : 0; i < kPlain; ++i) {
      if (kReads >> i & 1) inputs_[i].read(packets[i], run_, batch);
    }
    float mixed[kOperands][kBatch][kWidth];
    KD_UNROLL
    for (int i = kPlain; i < kOperands; ++i) {
      KD_UNROLL
      for (int k = 0; k < kBatch; ++k) {
        if ((kReads >> i & 1) && batch + k < run_.count)
          read_mixed(p, i, run_.position(batch + k), stride(i), mixed[i][k]);
      }
    }
    KD_UNROLL
    for (int k = 0; k < kBatch; ++k) {
      if ((kInRegisters && batch + k >= kPackets) || batch + k >= run_.count) break;
      Operands operands;
      KD_UNROLL
      for (int i = 0; i < kOperands; ++i) {
        if (!(kReads >> i & 1)) continue;
        if (kHeld && i < kTensors)
          packets[i][k] = kInRegisters ? held_[i][batch + k] : *shared_packet(batch + k, i);
        KD_UNROLL
        for (int e = 0; e < kWidth; ++e)
          operands[e][i] = i < kPlain ? element(packets[i][k], e) : mixed[i][k][e];
      }
      body(run_.position(batch + k), operands);
    }
  }

  // Only the threads of a very short row have more than one.
  template <u32 kReads, class Body>
  KD_DEVICE void visit_edges(Body body) {
    KD_NO_UNROLL
    for (int edge = lane(); edge < edges_; edge += lanes()) {
      const int index = edge_index(edge);
      float operands[kOperands];
      KD_UNROLL
      for (int i = 0; i < kPlain; ++i) {
        if (!(kReads >> i & 1)) continue;
        operands[i] = kHeld && i < kTensors && edge < lanes() ? first_edge_[i] : to_float(inputs_[i][index]);
      }
      KD_UNROLL
      for (int i = kPlain; i < kOperands; ++i) {
        if (!(kReads >> i & 1)) continue;
        float value[1];
        read_mixed(p, i, index, stride(i), value);
        operands[i] = value[0];
      }
      body(index, operands);
    }
  }

  const Params& p;
  int row_, slice_;
  int head_, edges_;  // Edges before the packets, and in all.
  Run run_;
  Span<const Element> inputs_[kPlain];
  Span<Element> outputs_[kOutputs];
  Packet held_[kTensors][kPackets];
  float first_edge_[kTensors];
};

}  // namespace rows
