// A pipeline for two tiles that a block uses one after the other in each step. Each loads while the other is
// in use, so even one stage, which is one buffer for each, hides the loads.
//
// Tiles of fp8 pass through registers, of which they take half as many. So both are under way all the time.
#pragma once

#include "tile/copy.h"

namespace kd {

// The steps go from `end - 1` down to `begin`, and a source gives a step's GlobalTile. In each of them the
// whole block calls `first`, `second` and `advance`. A tile lasts until the next of the former two.
template <int kStages, class First, class FirstSource, class Second, class SecondSource>
class AlternatingPipeline {
  static constexpr bool kWidens = decltype(CopyStream<First, FirstSource>::copy)::kWidens;
  static_assert(kStages == 1 || (kHasAsyncCopy && !kWidens),
                "without asynchronous copies a pipeline has one stage");

 public:
  KD_DEVICE AlternatingPipeline(First (&first)[kStages], FirstSource first_source, Second (&second)[kStages],
                                SecondSource second_source, int begin, int end)
      : first_{first, first_source}, second_{second, second_source}, begin_(begin), step_(end - 1) {
    if constexpr (kWidens) {
      commit_copies();  // The caller's own.
      fetch(first_, step_), fetch(second_, step_);
    } else {
      KD_NO_UNROLL
      for (int stage = 0; stage < kStages; ++stage) {
        start(first_, step_ - stage, stage);
        first_.finish(stage);
        if (stage + 1 < kStages) start(second_, step_ - stage, stage);
      }
    }
  }

  KD_DEVICE int step() const { return step_; }
  KD_DEVICE bool done() const { return step_ < begin_; }

  KD_DEVICE const First& first() {
    if (kWidens) return widen(first_);
    await_oldest();
    start(second_, step_ - (kStages - 1), stage_before());
    return first_.buffers[stage_];
  }
  KD_DEVICE const Second& second() {
    if (kWidens) return widen(second_);
    second_.finish(stage_before());
    await_oldest();
    start(first_, step_ - kStages, stage_);
    return second_.buffers[stage_];
  }
  KD_DEVICE void advance() {
    if constexpr (!kWidens) first_.finish(stage_);
    --step_, stage_ = stage_ + 1 < kStages ? stage_ + 1 : 0;
  }

 private:
  template <class Stream>
  KD_DEVICE void start(Stream& stream, int step, int stage) {
    if (step >= begin_) stream.start(step, stage);
    commit_copies();
  }
  // Only as far as the registers, since the buffer is in use.
  template <class Stream>
  KD_DEVICE void fetch(Stream& stream, int step) {
    if (step >= begin_ && stream.copy.is_whole(stream.source(step))) stream.start(step, 0);
  }
  template <class Stream>
  KD_DEVICE const auto& widen(Stream& stream) {
    if (!stream.copy.is_whole(stream.source(step_))) stream.start(step_, 0);
    stream.finish(0);
    fetch(stream, step_ - 1);
    await_oldest();
    return stream.buffers[0];
  }
  // After the barrier, the buffer of the tile before it is free too.
  static KD_DEVICE void await_oldest() { wait_copies<2 * kStages - 2>(), sync_block(); }
  KD_DEVICE int stage_before() const { return (stage_ ? stage_ : kStages) - 1; }

  CopyStream<First, FirstSource> first_;
  CopyStream<Second, SecondSource> second_;
  int begin_, step_, stage_ = 0;
};

}  // namespace kd
