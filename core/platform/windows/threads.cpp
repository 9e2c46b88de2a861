#include "platform/threads.h"

#include <windows.h>
// It needs windows.h first.
#include <tlhelp32.h>

#include <thread>

#include "platform/processor_groups.h"

namespace tilemul {
namespace {

// A process's threads are listed in the order in which they started. 0 if they cannot be listed.
DWORD first_thread_id() {
  const HANDLE snapshot = CreateToolhelp32Snapshot(TH32CS_SNAPTHREAD, 0);
  if (snapshot == INVALID_HANDLE_VALUE) return 0;
  THREADENTRY32 entry{};
  entry.dwSize = sizeof entry;
  bool is_listed = Thread32First(snapshot, &entry);
  while (is_listed && entry.th32OwnerProcessID != GetCurrentProcessId())
    is_listed = Thread32Next(snapshot, &entry);
  CloseHandle(snapshot);
  return is_listed ? entry.th32ThreadID : 0;
}

}  // namespace

// Ctrl-C comes on a thread of its own, so there are no signals to block.
void start_background_thread(std::function<void()> body, const CpuList& cpus, int number) {
  HMODULE this_library;  // the thread outlives a FreeLibrary
  GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN,
                     reinterpret_cast<LPCWSTR>(start_background_thread), &this_library);
  std::thread thread(std::move(body));
  if (!cpus.empty()) {
    const auto [group, mask] = group_of_thread(cpus, number);
    const GROUP_AFFINITY affinity{mask, WORD(group), {}};
    SetThreadGroupAffinity(thread.native_handle(), &affinity, nullptr);
  }
  thread.detach();
}

// The shortest real sleep lasts until the next tick of the clock, up to 16 ms later.
void sleep_briefly(std::chrono::microseconds) { SwitchToThread(); }

bool on_fork(void (*)(), void (*)(), void (*)()) { return true; }

bool is_main_thread() {
  static const DWORD first = first_thread_id();
  return GetCurrentThreadId() == first;
}

int current_cpu() { return -1; }
void move_off_cpu(int) {}

}  // namespace tilemul
