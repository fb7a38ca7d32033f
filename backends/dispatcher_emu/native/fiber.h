// Switching between stacks. ucontext makes a system call at every switch, so it is only the fallback.
#pragma once

#include <stddef.h>

#if (defined(__x86_64__) || defined(__aarch64__)) && !defined(KD_EMU_UCONTEXT)

extern "C" __attribute__((visibility("hidden"))) void switch_stack(void** save,
                                                                   void* resume) asm("kd_emu_switch_stack");

#ifdef __x86_64__
asm(R"(
  .text
  .p2align 4
kd_emu_switch_stack:
  pushq %rbp; pushq %rbx; pushq %r12; pushq %r13; pushq %r14; pushq %r15
  movq %rsp, (%rdi)
  movq %rsi, %rsp
  popq %r15; popq %r14; popq %r13; popq %r12; popq %rbx; popq %rbp
  ret
)");
// Six registers, the entry, and the slot of a return address, which keeps the ABI's alignment.
constexpr int kFrameWords = 8, kFramePointerWord = 5, kEntryWord = 6;

#else
asm(R"(
  .text
  .p2align 4
kd_emu_switch_stack:
  sub sp, sp, #160
  stp x29, x30, [sp]
  stp x19, x20, [sp, #16]
  stp x21, x22, [sp, #32]
  stp x23, x24, [sp, #48]
  stp x25, x26, [sp, #64]
  stp x27, x28, [sp, #80]
  stp d8, d9, [sp, #96]
  stp d10, d11, [sp, #112]
  stp d12, d13, [sp, #128]
  stp d14, d15, [sp, #144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x29, x30, [sp]
  ldp x19, x20, [sp, #16]
  ldp x21, x22, [sp, #32]
  ldp x23, x24, [sp, #48]
  ldp x25, x26, [sp, #64]
  ldp x27, x28, [sp, #80]
  ldp d8, d9, [sp, #96]
  ldp d10, d11, [sp, #112]
  ldp d12, d13, [sp, #128]
  ldp d14, d15, [sp, #144]
  add sp, sp, #160
  ret
)");
constexpr int kFrameWords = 20, kFramePointerWord = 0, kEntryWord = 1;
#endif

struct Fiber {
  void* stack_pointer;

  // `entry` must not return, and the stack must end at a multiple of 16.
  void prepare(char* stack, size_t bytes, void (*entry)()) {
    void** frame = reinterpret_cast<void**>(stack + bytes) - kFrameWords;
    frame[kFramePointerWord] = nullptr;
    frame[kEntryWord] = reinterpret_cast<void*>(entry);
    stack_pointer = frame;
  }
  void switch_to(Fiber& next) { switch_stack(&stack_pointer, next.stack_pointer); }
};

#else
#include <ucontext.h>

struct Fiber {
  ucontext_t context;

  void prepare(char* stack, size_t bytes, void (*entry)()) {
    getcontext(&context);
    context.uc_stack.ss_sp = stack;
    context.uc_stack.ss_size = bytes;
    context.uc_link = nullptr;
    makecontext(&context, entry, 0);
  }
  void switch_to(Fiber& next) { swapcontext(&context, &next.context); }
};
#endif
