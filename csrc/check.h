// Native code throws; it never aborts. Python sees a failed check as a ValueError.
#pragma once

#include <stdexcept>
#include <string>
#include <type_traits>

namespace selfright {

template <class Part>
std::string describe(const Part& part) {
  if constexpr (std::is_arithmetic_v<Part>) {
    return std::to_string(part);
  } else {
    return std::string(part);
  }
}

template <class... Parts>
void check(bool holds, const Parts&... message) {
  if (!holds) [[unlikely]] {
    throw std::invalid_argument((describe(message) + ...));
  }
}

}  // namespace selfright
