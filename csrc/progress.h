// The kernels' side of the page that a worker shares with its supervisor (see progress.py).
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string_view>

namespace selfright {

class Progress {
 public:
  static constexpr size_t kBytes = 256;

  explicit Progress(std::byte* page = nullptr) : page_(page) {}

  // Only the thread that runs the step writes, so this needs no lock.
  void advance() const {
    if (!page_) return;
    auto* counter = reinterpret_cast<volatile uint64_t*>(page_);
    *counter = *counter + 1;
  }

  void announce(std::string_view operation) const {
    if (!page_) return;
    const size_t size = std::min(operation.size(), kBytes - kOperation - 1);
    std::memcpy(page_ + kOperation, operation.data(), size);
    page_[kOperation + size] = std::byte{0};
  }

 private:
  static constexpr size_t kOperation = 128;
  std::byte* page_;
};

// From now on, a crash signal that another process sends leaves the sender in the page behind `fd`,
// so that no request is blamed for it. The signal then takes its earlier course.
void note_signal_senders(int fd);

}  // namespace selfright
