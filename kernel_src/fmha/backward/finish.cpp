// The last launch: a block scales the dQ of one tile of rows, and rounds it into the output.
#include "fmha/backward/rows.h"
#include "tile/global.h"

namespace kd::fmha {

struct Params : Sequences, Rows {
  Element* dq;
  i64 dq_strides[4];
  const Scale* scale;
  float host_scale;
};

KD_KERNEL(attention_backward_finish) {
  await_previous_launch();
  allow_next_launch();
  const RowTile tile = find_row_tile(p, block_x());
  const float scale = soundness(p, tile) * (kDeviceScale ? read_scalar<float>(p.scale) : p.host_scale);
  constexpr int kAcross = kDimQ / 32;
  for (int piece = uniform(wave_id()); piece < kBlockM / 16 * kAcross; piece += kThreads / kWaveSize) {
    const int row = piece / kAcross * 16, column = piece % kAcross * 32;
    Accumulator<16, 32> sums = {};
    dq_totals_of(p, block_x()).read(sums, row, column);
    KD_UNROLL
    for (int slot = 0; slot < sums.kSlots; ++slot) {
      const int token = tile.first_row + row + sums.row(slot);
      Element* to = p.dq + offset_of(p.dq_strides, tile.batch, tile.head, tile.q_start + token);
      store_row<kWideStores>(to + column * p.dq_strides[kColumn], p.dq_strides[kColumn], kHeadQ - column,
                             token < tile.seqlen_q, sums, slot, scale);
    }
  }
}

}  // namespace kd::fmha
