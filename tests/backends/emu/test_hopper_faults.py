"""Faults in the use of Hopper's asynchronous work. One kernel holds them all, and a number chooses."""

import numpy as np
import pytest
from dispatcher_emu import SanitizerError, sanitize

from dispatcher import LaunchError
from tests.kernel_src.arch.test_hopper import INCLUDES, boxes
from tests.kernel_src.harness import mark_of, run

# Warpgroup 0 loads a tile twice into one buffer; 1 multiplies it, changes it and stores it. Then the two
# blocks exchange a word.
BODY = """
  const auto is = [&](int fault) { return p.fault == fault; };
  char* s = shared_memory();
  Barrier *filled = reinterpret_cast<Barrier*>(s + 8192), *emptied = filled + 1, *box = filled + 2;
  float* slot = reinterpret_cast<float*>(filled + 3);
  if (t == 0) {
    filled->init(1); // init
    if (!is(NO_INIT)) emptied->init(is(FEW_ARRIVALS) ? 2 : 4);
    box->init(1); // mailbox
    box->arrive_and_expect(4);
    if (!is(NOT_PUBLISHED)) publish_barriers();
  }
  if (!is(INIT_UNORDERED)) sync_block();
  announce_block();
  if (t < 128) {
    if (is(KEPT_REGISTERS)) shrink_registers<128>(); else shrink_registers<24>();
    for (int n = 0; t == 0 && n < 2; ++n) {
      if (!is(NO_EMPTY_WAIT)) emptied->wait(~n & 1); // empty
      filled->arrive_and_expect(8192 + 16 * (is(MANY_BYTES) - is(FEW_BYTES))); // expect
      copy_box(s + 16 * is(BOX_PLACE), p.map, *filled, 0, 0, 64 * n, is(BOX_START)); // load
    }
  } else if (t < 256) {
    grow_registers<240>(); // grow
    Vec<float, 8> sums[1];
    Vec<u32, 4> a[1] = {};
    for (int n = 0; n < 2; ++n) {
      if (!is(LATE_WAIT)) filled->wait(is(WRONG_PHASE) ? 0 : n); // full
      if (is(UNFENCED_READ)) p.out[256 * block_x() + t] = s[t]; // read
      pin(a);
      if (!is(IDLE_WAVE) || t < 224) begin_products(); // begin
      const u64 b = describe_matrix(shared_address(s), 16384 * is(BEYOND) + 32 * is(LANES_DIFFER) * (t % 2));
      WarpgroupMatrix<1>::multiply<f16, false, false>(sums, a[0], b); // multiply
      if (!is(NO_COMMIT)) commit_products();
      if (is(OPERAND_CHANGED)) a[0][1] = 1; // operand
      if (is(EARLY_RELEASE) && elect_lane()) emptied->arrive();
      if (is(EARLY_RELEASE)) filled->wait(1);
      wait_products<0>(sums);
      p.out[256 * block_x() + t] = sums[0][0]; // sums
      if (is(LATE_WAIT)) filled->wait(n);
      if (n == 0 && elect_lane()) emptied->arrive();
    }
    wait_at(1, is(MANY_THREADS) ? 256 : 128); // named
    s[t] = 1; // write
    if (!is(NO_FENCE) && !is(LATE_FENCE)) finish_shared_accesses();
    if (!is(NO_BARRIER)) wait_at(1, 128);
    if (t == 255) {
      if (is(LATE_FENCE)) finish_shared_accesses();
      store_box(s, p.to, 0, 0, 64 * block_x() - is(NEGATIVE), 0); // store
      commit_stores();
      if (is(SOURCE_CHANGED)) s[0] = 2; // change
      if (!is(NO_STORE_WAIT)) wait_stores<0>();
    }
  } else {
    shrink_registers<160>();
    if (is(BYSTANDER)) filled->wait(0); // bystander
  }
  await_blocks();
  if (t == 0) send(1 - block_x() + 2 * is(NO_SUCH_BLOCK), slot, 1, box); // send
  if (t == 0 && !is(NO_MAIL_WAIT) && !is(MAIL_UNREAD)) await_mail(box);
  if (t == 0 && !is(MAIL_UNREAD)) p.out[256 * block_x()] = *slot; // mail"""

# The kind, the marks of the faulty line and of the other, and part of the message.
FAULTS = {
    "NO_INIT": ("unwritten", "empty", None, "byte 8200 .* as a barrier, but none is initialised"),
    "INIT_UNORDERED": ("race", "full", "init", "nothing orders its initialisation"),
    "NOT_PUBLISHED": ("race", "send", "mailbox", "nothing orders its initialisation"),
    "KEPT_REGISTERS": ("deadlock", "grow", "empty", "registers that no warpgroup has given up"),
    "NO_EMPTY_WAIT": ("race", "expect", None, "phase 0 has its 1 arrivals"),
    "FEW_ARRIVALS": ("deadlock", "empty", "full", "phase 2 .* 0 of 2 arrivals"),
    "BYSTANDER": ("race", "full", "bystander", "may still wait for the phase before"),
    "MANY_BYTES": ("deadlock", "full", "empty", "1 of 1 arrivals and 8192 of 8208 bytes"),
    "FEW_BYTES": ("race", "full", "load", "expects 8176 bytes, but 8192 are under way"),
    "BOX_PLACE": ("misaligned", "load", None, "offset 16, .* multiple of 128"),
    "BOX_START": ("misaligned", "load", None, "starts a box at element 1"),
    "LATE_WAIT": ("race", "multiply", "load", "has not waited for the transfer"),
    "WRONG_PHASE": ("race", "load", "multiply", "reads, with no barrier between"),
    "UNFENCED_READ": ("race", "load", "read", "thread 128 reads, with no proxy fence"),
    "IDLE_WAVE": ("deadlock", "begin", "empty", "96 of 128 threads"),
    "BEYOND": ("out-of-bounds", "multiply", None, "of shared memory, which has 8224"),
    "LANES_DIFFER": ("divergence", "multiply", None, "other matrices than thread"),
    "NO_COMMIT": ("race", "sums", "multiply", "reads the sums of a wgmma"),
    "OPERAND_CHANGED": ("race", "operand", "multiply", "writes the operand of a wgmma"),
    "EARLY_RELEASE": ("race", "multiply", "load", "overwritten before the wait"),
    "MANY_THREADS": ("deadlock", "named", None, "128 of 256 threads"),
    "NO_FENCE": ("race", "store", "write", "thread 128 writes, with no proxy fence"),
    "NO_BARRIER": ("race", "store", "write", "with no .*barrier"),
    "NEGATIVE": ("out-of-bounds", "store", None, "index -1"),
    "SOURCE_CHANGED": ("race", "store", "change", "overwritten before the wait"),
    "NO_STORE_WAIT": ("race", "store", None, "has not waited for its TMA store"),
    "NO_SUCH_BLOCK": ("out-of-bounds", "send", None, "of a cluster of 2"),
    "NO_MAIL_WAIT": ("unwritten", "mail", None, "nothing has written"),
    "MAIL_UNREAD": ("race", "send", None, "ends while 4 bytes are under way"),
}
CORRECT = ["NONE", "LATE_FENCE"]
NUMBERS = {name: number for number, name in enumerate([*CORRECT, *FAULTS])}


def launch(fault):
    x, y = np.ones((2, 1, 1, 128, 64), np.float16)
    maps = {"map": boxes("x", x, (1, 1, 64, 64), 128), "to": boxes("y", y, (1, 1, 64, 64), 128)}
    options = {"threads": 384, "grid": 2, "cluster": 2, "shared": 8224, "includes": INCLUDES}
    out = np.zeros(512, np.float32)
    run("emu:sm_90", BODY, **options, constants=NUMBERS, **maps, x=x, y=y, out=out, fault=NUMBERS[fault])
    return out


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_reported_with_its_lines(fault):
    kind, at, other, message = FAULTS[fault]
    with pytest.raises(SanitizerError, match=message) as caught, sanitize():
        launch(fault)
    error = caught.value
    marks = (mark_of(BODY, stack, INCLUDES) for stack in (error.stack, error.other_stack))
    assert (error.kind, *marks) == (kind, at, other)


@pytest.mark.parametrize("variant", CORRECT)
def test_the_proxy_fence_may_stand_on_either_side_of_the_barrier(variant):
    with sanitize():
        assert launch(variant)[::256].tolist() == [1, 1]


def test_without_the_sanitizer_a_missing_wait_gives_poison_and_a_hang_is_an_error(monkeypatch):
    monkeypatch.delenv("DISPATCHER_EMU_SANITIZE", raising=False)
    assert not np.isnan(launch("NONE")).any()
    assert np.isnan(launch("LATE_WAIT")[128:160]).all()
    with pytest.raises(LaunchError, match=r"deadlock: thread 128 waits for phase 0 .* 8192 of 8208 bytes"):
        launch("MANY_BYTES")
