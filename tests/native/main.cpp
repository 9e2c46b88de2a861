// Runs the tests whose file or name ends with the argument, and stops at the first failure.
#include <cstdio>
#include <cstdlib>

#include "harness.h"

namespace {

constexpr int kSkipped = 77;

struct Test {
  std::string file, name;
  void (*body)();
};

std::vector<Test>& tests() {
  static std::vector<Test> all;
  return all;
}

bool ends_with(const std::string& text, const std::string& end) {
  return text.size() >= end.size() && text.substr(text.size() - end.size()) == end;
}

thread_local std::uint64_t random_state = 0;

}  // namespace

thread_local std::string context;

bool enrol(const char* file, const char* name, void (*body)()) {
  tests().push_back({file, name, body});
  return true;
}

void fail(const char* file, int line, const std::string& what) {
  std::fprintf(stderr, "%s:%d: %s\n%s\n", file, line, what.c_str(), context.c_str());
  std::_Exit(EXIT_FAILURE);
}

// The high halves of two steps of a linear congruential generator.
std::uint64_t random_bits() {
  const auto next = [] { return (random_state = random_state * 6364136223846793005u + 1) >> 32; };
  const std::uint64_t high = next();
  return high << 32 | next();
}

int main(int count, char** arguments) {
  if (const char* isa; tilemul_get_isa(&isa) != TILEMUL_OK) {
    std::puts(tilemul_last_error());
    return kSkipped;
  }
  const std::string wanted = count > 1 ? arguments[1] : "";
  int passed = 0;
  for (const Test& test : tests()) {
    if (!ends_with(test.file, wanted) && !ends_with(test.name, wanted)) continue;
    std::puts(test.name.c_str()), std::fflush(stdout);
    random_state = 1, context.clear();
    CHECK_OK(tilemul_set_num_threads(2));
    test.body();
    ++passed;
  }
  CHECK(passed > 0);
  std::printf("%d passed, 0 failed\n", passed);
}
