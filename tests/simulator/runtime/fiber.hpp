// A stack to run one GPU thread on. Switches use _longjmp, since swapcontext makes a system call.
#pragma once

#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace model {

class Fiber {
 public:
  // `body` ends by suspending for good.
  explicit Fiber(void (*body)()) : body_(body) {
    const size_t guard = sysconf(_SC_PAGESIZE);
    void* memory = mmap(nullptr, guard + kBytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED || mprotect(memory, guard, PROT_NONE) != 0) std::abort();
    stack_ = static_cast<char*>(memory) + guard;
    static unsigned made = 0;
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stack_;
    context.uc_stack.ss_size = kBytes - made++ % 64 * 64;  // spreads the stacks over the cache
    makecontext(&context, root, 0);
    starting_ = this;
    if (!_setjmp(scheduler_)) setcontext(&context);
  }

  // The next `resume` runs the body from its start, wherever it was.
  void rewind() { std::memcpy(next_, start_, sizeof(jmp_buf)); }

  void resume() {
    if (!_setjmp(scheduler_)) _longjmp(next_, 1);
  }

  void suspend() {
    if (!_setjmp(next_)) _longjmp(scheduler_, 1);
  }

  bool holds(const void* address) const { return uintptr_t(address) - uintptr_t(stack_) < kBytes; }

 private:
  static constexpr size_t kBytes = 128 * 1024;

  static void root() {
    Fiber* volatile self = starting_;
    if (!_setjmp(self->start_)) _longjmp(scheduler_, 1);
    self->body_();
    std::abort();
  }

  static inline jmp_buf scheduler_;
  static inline Fiber* starting_;
  void (*body_)();
  char* stack_;
  jmp_buf next_, start_;
};

}  // namespace model
