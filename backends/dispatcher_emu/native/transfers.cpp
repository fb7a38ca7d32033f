// TMA's loads and stores of boxes, and words sent between the blocks of a cluster. A load poisons its target
// at once, and lands at its barrier. A store reads shared memory only at the wait for its group.
#include <string.h>

#include "sanitizer.h"

namespace emu {
namespace {

Transfer& append(Machine& m, Transfers& list, const Transfer& transfer) {
  Cluster& cluster = m.cluster;
  cluster.is_used = true;
  if (!cluster.free && cluster.transfer_count == kMaxTransfers) {
    fail(m, "%d transfers are under way, and no thread waits for any", kMaxTransfers);
  }
  Transfer* added = cluster.free ? cluster.free : &cluster.transfers[cluster.transfer_count++];
  if (cluster.free) cluster.free = added->next;
  *added = transfer;
  (list.first ? list.last->next : list.first) = added;
  return *(list.last = added);
}

Transfer take_first(Machine& m, Transfers& list) {
  const Transfer taken = *list.first;
  list.first->next = m.cluster.free;
  m.cluster.free = list.first;
  list.first = taken.next;
  return taken;
}

// Visits each 16 bytes of the box: where they are in shared memory, where in the tensor, and how many of them
// the tensor has.
template <class Visit>
void each_chunk(const Transfer& transfer, Visit visit) {
  const TensorMap& map = *transfer.map;
  const int last = map.axes - 1, row_bytes = map.box[last] * map.element_bytes;
  const int64_t start = int64_t(transfer.indices[last]) * map.element_bytes;
  const int64_t end = int64_t(map.shape[last]) * map.element_bytes;
  for (int row = 0; row * row_bytes < transfer.bytes; ++row) {
    bool is_inside = true;
    int64_t offset = start;
    for (int axis = last - 1, rest = row; axis >= 0; rest /= map.box[axis--]) {
      const int64_t index = int64_t(transfer.indices[axis]) + rest % map.box[axis];
      is_inside &= index >= 0 && index < map.shape[axis];
      if (is_inside) offset += index * map.strides[axis];
    }
    for (int byte = 0; byte < row_bytes; byte += 16) {
      const int64_t left = is_inside && start + byte >= 0 ? end - start - byte : 0;
      const uintptr_t place = uintptr_t(transfer.shared) + row * row_bytes + byte;
      visit(reinterpret_cast<char*>(swizzled(place, map.swizzle_bytes)), map.first + offset + byte,
            left < 0    ? 0
            : left < 16 ? int(left)
                        : 16);
    }
  }
}

Transfer box_at(Machine& m, Caller caller, const void* shared, const void* opaque, const int* indices,
                int axes, Touch in_global) {
  const TensorMap& map = *static_cast<const TensorMap*>(opaque);
  if (is_local(m, opaque)) fail(m, "thread %d: TMA cannot use a copy of a tensor map", m.lane->id);
  if (map.axes != axes) {
    fail(m, "thread %d: TMA got %d indices for a tensor map of %d axes", m.lane->id, axes, map.axes);
  }
  Transfer box = {nullptr, static_cast<char*>(const_cast<void*>(shared)), &map, {}, map.element_bytes};
  box.site = site_of(m, caller, 0, true);
  for (int axis = 0; axis < axes; ++axis) {
    box.indices[axis] = indices[axis];
    box.bytes *= map.box[axis];
  }
  require_in_shared(m, caller, shared, box.bytes, 128, "TMA");
  if (int64_t(indices[axes - 1]) * map.element_bytes % 16) {
    report(m, kMisaligned, m.lane->id, box.site, 0,
           "starts a box at element %d of its rows, but TMA starts only at multiples of 16 bytes",
           indices[axes - 1]);
  }
  if (!m.sanitizer) return box;
  each_chunk(box, [&](char*, char* global, int valid) {
    if (in_global == Touch::kRead) return check_access(m, caller, global, valid, in_global);
    if (valid) check_global_bounds(m, caller, global, 16, in_global);
  });
  return box;
}

Transfer range_at(Machine& m, Caller caller, const void* shared, const void* global, int bytes,
                  const char* verb) {
  Transfer range = {nullptr, static_cast<char*>(const_cast<void*>(shared)), nullptr, {}, bytes};
  range.site = site_of(m, caller, 0, true);
  require_in_shared(m, caller, shared, bytes, 16, "TMA");
  if ((uintptr_t(global) | bytes) % 16) {
    report(m, kMisaligned, m.lane->id, range.site, 0,
           "%s %d bytes at %d past a multiple of 16, but TMA takes only such multiples", verb, bytes,
           int(uintptr_t(global) % 16));
  }
  return range;
}

void start(Machine& m, Barrier& barrier, const Transfer& transfer) {
  if (m.sanitizer) start_transfer(m, transfer, &barrier - m.cluster.barriers);
  memset(transfer.shared, kPoison, transfer.bytes);
  append(m, barrier.transfers, transfer);
  barrier.started_bytes += transfer.bytes;
  if (!barrier.missing) ++barrier.version;
}

void start_store(Machine& m, const Transfer& transfer) {
  Underway::Counts& own = m.lane->work->counts;
  Transfer& store = append(m, own.stores, transfer);
  store.group = own.store_group;
  if (!m.sanitizer) return;
  store.time = tick(m);
  start_async_read(m, access_now(m, store.site, Access::kBoxRead), store.shared, store.bytes);
}

void add_to_sums(Machine& m, const Transfer& range) {
  for (int byte = 0; m.sanitizer && byte < range.bytes; byte += 16)
    touch_bytes(m, range.site, reinterpret_cast<char*>(range.sums) + byte, 16, Touch::kAtomicWrite);
  for (int i = 0; i < range.bytes / 4; ++i) range.sums[i] += reinterpret_cast<float*>(range.shared)[i];
}

}  // namespace

void land(Machine& m, Transfers& list) {
  const Transfer transfer = take_first(m, list);
  if (m.sanitizer) land_copy(m, transfer.shared, transfer.bytes);
  if (!transfer.map)
    return void(memcpy(transfer.shared, transfer.source ? transfer.source : &transfer.word, transfer.bytes));
  each_chunk(transfer, [](char* shared, const char* global, int valid) {
    if (valid == 16) return void(memcpy(shared, global, 16));
    for (int i = 0; i < 16; ++i) shared[i] = i < valid ? global[i] : 0;
  });
}

void load_box(void* shared, const void* map, void* barrier, const int* indices, int axes) {
  Machine& m = *running;
  const Transfer box = box_at(m, KD_CALLER, shared, map, indices, axes, Touch::kRead);
  start(m, barrier_at(m, KD_CALLER, barrier, m.rank), box);
}

void load_range(void* shared, const void* global, int bytes, void* barrier) {
  Machine& m = *running;
  Transfer range = range_at(m, KD_CALLER, shared, global, bytes, "loads");
  range.source = global;
  for (int byte = 0; m.sanitizer && byte < bytes; byte += 16)
    check_access(m, KD_CALLER, static_cast<const char*>(global) + byte, 16, Touch::kRead);
  start(m, barrier_at(m, KD_CALLER, barrier, m.rank), range);
}

void send(int rank, void* slot, unsigned word, void* barrier) {
  Machine& m = *running;
  Transfer transfer = {nullptr, nullptr, nullptr, {}, sizeof word, site_of(m, KD_CALLER, 0, true), word};
  if (rank < 0 || rank >= m.job.cluster) {
    report(m, kOutOfBounds, m.lane->id, transfer.site, 0, "sends to block %d of a cluster of %d", rank,
           m.job.cluster);
  }
  require_in_shared(m, KD_CALLER, slot, sizeof word, sizeof word, "a word for another block");
  transfer.shared = shared_of(m, rank) + offset_of(m, slot);
  start(m, barrier_at(m, KD_CALLER, barrier, rank), transfer);
}

void store_box(const void* shared, const void* map, const int* indices, int axes) {
  Machine& m = *running;
  const Transfer box = box_at(m, KD_CALLER, shared, map, indices, axes, Touch::kWrite);
  for (int axis = 0; axis < axes; ++axis) {
    if (indices[axis] >= 0) continue;
    report(m, kOutOfBounds, m.lane->id, box.site, 0,
           "stores a box at index %d, but TMA stores at none below 0", indices[axis]);
  }
  start_store(m, box);
}

void add_range(float* global, const void* shared, int bytes) {
  Machine& m = *running;
  Transfer range = range_at(m, KD_CALLER, shared, global, bytes, "adds");
  range.sums = global;
  if (m.sanitizer) check_global_bounds(m, KD_CALLER, global, bytes, Touch::kAtomicWrite);
  start_store(m, range);
}

void commit_stores() { ++running->lane->work->counts.store_group; }

void wait_stores(int pending) {
  Machine& m = *running;
  Underway::Counts& own = m.lane->work->counts;
  if (m.sanitizer) settle_watches(m);
  while (own.stores.first && own.store_group - own.stores.first->group > uint32_t(pending)) {
    const Transfer box = take_first(m, own.stores);
    if (m.sanitizer)
      end_async_read(m, access_now(m, box.site, Access::kBoxRead), box.time, box.shared, box.bytes);
    if (box.sums) {
      add_to_sums(m, box);
      continue;
    }
    each_chunk(box, [&](const char* shared, char* global, int valid) {
      if (!valid) return;
      // As a card does, even where the row ends within these 16 bytes.
      if (m.sanitizer) touch_bytes(m, box.site, global, 16, Touch::kWrite);
      memcpy(global, shared, 16);
    });
  }
}

}  // namespace emu
