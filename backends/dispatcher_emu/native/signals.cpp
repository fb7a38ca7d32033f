// Turns a kernel's crash into a failed launch, and lets Ctrl-C stop a kernel that spins.
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include "machine.h"

namespace emu {
namespace {

constexpr int kCrashes[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};
constexpr int kInterrupts[] = {SIGINT, SIGALRM};

struct sigaction previous[NSIG];

// Only Python's main thread handles interrupts, so there is one of these at most.
struct {
  Machine* volatile machine;
  pthread_t thread;
  pid_t process;
} listener;

bool is_function(const struct sigaction& action) {
  return action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN;
}

void call_previous(int number, siginfo_t* info, void* context) {
  const struct sigaction& action = previous[number];
  action.sa_flags& SA_SIGINFO ? action.sa_sigaction(number, info, context) : action.sa_handler(number);
}

void on_crash(int number, siginfo_t* info, void* context) {
  Machine* m = running;
  if (!m || !m->in_fiber) {
    if (is_function(previous[number])) return call_previous(number, info, context);
    signal(number, SIG_DFL);
    raise(number);
    return;
  }
  const int thread = m->lane->id;
  if (number == SIGFPE) fail(*m, "thread %d divided an integer by zero, or overflowed a division", thread);
  if (number == SIGILL) fail(*m, "thread %d ran into a trap", thread);
  if (is_local(*m, info->si_addr)) {
    fail(*m, "thread %d needs more than %zu KiB of stack", thread, kStackBytes >> 10);
  }
  fail(*m, "thread %d made an illegal or misaligned access; DISPATCHER_EMU_SANITIZE=1 finds the line",
       thread);
}

// Python's handler only takes a note. Pausing lets Python act on it, and resume if it raises nothing.
void on_interrupt(int number, siginfo_t* info, void* context) {
  Machine* m = listener.process == getpid() ? listener.machine : nullptr;
  if (m && !pthread_equal(pthread_self(), listener.thread)) {
    pthread_kill(listener.thread, number);
    return;
  }
  call_previous(number, info, context);
  if (m && m->in_fiber) leave(*m, kPaused);
}

// A handler here may never return, so it must not leave its signal blocked.
void install(int number, void (*handler)(int, siginfo_t*, void*), int flags) {
  struct sigaction action = {};
  action.sa_sigaction = handler;
  action.sa_flags = SA_SIGINFO | SA_NODEFER | flags;
  sigaction(number, &action, nullptr);
}

__attribute__((constructor)) void catch_crashes() {
  for (int number : kCrashes) {
    sigaction(number, nullptr, &previous[number]);
    install(number, on_crash, SA_ONSTACK);
  }
}

}  // namespace

void run_guarded(Machine& m, bool is_main_thread) {
  stack_t stack = {}, old_stack;
  stack.ss_sp = m.signal_stack;
  stack.ss_size = sizeof m.signal_stack;
  const bool has_stack = sigaltstack(&stack, &old_stack) == 0;
  if (is_main_thread) {
    listener.thread = pthread_self();
    listener.process = getpid();
    listener.machine = &m;
    for (int number : kInterrupts) {
      struct sigaction current;
      sigaction(number, nullptr, &current);
      // The child of a fork may have inherited ours.
      if (current.sa_sigaction != on_interrupt) previous[number] = current;
      if (is_function(current)) install(number, on_interrupt, 0);
    }
  }
  running = &m;
  m.host.switch_to(m.paused);
  running = nullptr;
  if (is_main_thread) {
    listener.machine = nullptr;
    for (int number : kInterrupts) {
      if (is_function(previous[number])) sigaction(number, &previous[number], nullptr);
    }
  }
  if (has_stack) sigaltstack(&old_stack, nullptr);
}

}  // namespace emu
