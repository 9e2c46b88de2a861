#include "platform/libraries.h"

#include <dlfcn.h>

namespace tilemul {

void* find_loaded_symbol(const std::string& library, const char* name) {
  void* const handle = dlopen(library.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (!handle) return nullptr;
  void* const symbol = dlsym(handle, name);
  if (!symbol) dlclose(handle);
  return symbol;
}

}  // namespace tilemul
