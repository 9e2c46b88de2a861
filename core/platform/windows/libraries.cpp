#include "platform/libraries.h"

#include <windows.h>

#include <algorithm>
#include <vector>

// The DLL exports all its symbols, but those of its C runtime would clash with a program's own.
asm(R"(.section .drectve, "yni"
       .ascii " -exclude-symbols:atexit,_CRT_INIT,__mingw_module_is_dll,unw_getcontext,__unw_getcontext"
       .text)");

namespace tilemul {
namespace {

HMODULE loaded_library(const std::string& path) {
  std::wstring wide(path.size() + 1, 0);
  MultiByteToWideChar(CP_UTF8, 0, path.c_str(), -1, wide.data(), int(wide.size()));
  return GetModuleHandleW(wide.c_str());
}

// Appends those in its import table that are not yet listed.
void add_imported(HMODULE library, std::vector<HMODULE>& libraries) {
  const char* const image = reinterpret_cast<const char*>(library);
  const auto* const headers = reinterpret_cast<const IMAGE_NT_HEADERS*>(
      image + reinterpret_cast<const IMAGE_DOS_HEADER*>(image)->e_lfanew);
  const DWORD table =
      headers->OptionalHeader.DataDirectory[IMAGE_DIRECTORY_ENTRY_IMPORT].VirtualAddress;
  for (auto* entry = reinterpret_cast<const IMAGE_IMPORT_DESCRIPTOR*>(image + table);
       table && entry->Name; ++entry) {
    const HMODULE imported = GetModuleHandleA(image + entry->Name);
    if (imported && std::find(libraries.begin(), libraries.end(), imported) == libraries.end())
      libraries.push_back(imported);
  }
}

}  // namespace

// GetProcAddress looks at one library only, so this goes through them breadth first, as dlsym does.
void* find_loaded_symbol(const std::string& library, const char* name) {
  std::vector<HMODULE> libraries{loaded_library(library)};
  for (std::size_t i = 0; libraries[0] && i < libraries.size(); ++i) {
    if (void* const symbol = reinterpret_cast<void*>(GetProcAddress(libraries[i], name))) {
      HMODULE pinned;
      GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN,
                         static_cast<LPCWSTR>(symbol), &pinned);
      return symbol;
    }
    add_imported(libraries[i], libraries);
  }
  return nullptr;
}

}  // namespace tilemul
