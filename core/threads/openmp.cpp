#include "threads/openmp.h"

#include <cstdint>

#include "platform/libraries.h"

namespace tilemul {
namespace {

// Intel's and LLVM's runtimes offer GCC's interface too, but not on Windows. This is their own.
struct SourceLocation {
  std::int32_t reserved = 0, flags = 2, more_reserved[2] = {};
  const char* text = ";tilemul;parallel;0;0;;";
};
using Member = void(void*);
using Microtask = void(std::int32_t*, std::int32_t*, Member*, void*);
using ThreadNumber = std::int32_t(SourceLocation*);
using PushThreads = void(SourceLocation*, std::int32_t thread, std::int32_t threads);
using ForkCall = void(SourceLocation*, std::int32_t arguments, Microtask*, ...);

struct {
  ThreadNumber* thread_number;
  PushThreads* push_threads;
  ForkCall* fork_call;
} kmp;

void kmp_parallel(Member* member, void* data, unsigned threads, unsigned) {
  static SourceLocation here;
  Microtask* const task = [](std::int32_t*, std::int32_t*, Member* run, void* its) { run(its); };
  kmp.push_threads(&here, kmp.thread_number(&here), std::int32_t(threads));
  kmp.fork_call(&here, 2, task, member, data);
}

}  // namespace

OpenMpParallel find_openmp(const std::string& library) {
  if (void* const gccs = find_loaded_symbol(library, "GOMP_parallel"))
    return reinterpret_cast<OpenMpParallel>(gccs);
  kmp = {find_loaded_function<ThreadNumber>(library, "__kmpc_global_thread_num"),
         find_loaded_function<PushThreads>(library, "__kmpc_push_num_threads"),
         find_loaded_function<ForkCall>(library, "__kmpc_fork_call")};
  return kmp.thread_number && kmp.push_threads && kmp.fork_call ? kmp_parallel : nullptr;
}

}  // namespace tilemul
