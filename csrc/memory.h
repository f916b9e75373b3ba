// Memory for weights, caches and scratch work.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <vector>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace selfright {

// Tells AddressSanitizer that only the first `used` bytes may be touched. It cannot know that of
// mapped or reused memory.
inline void fence([[maybe_unused]] void* data, [[maybe_unused]] size_t used,
                  [[maybe_unused]] size_t size) {
#ifdef __SANITIZE_ADDRESS__
  __asan_poison_memory_region(data, size);
  __asan_unpoison_memory_region(data, used);
#endif
}

constexpr size_t kCacheLine = 64;

template <class T>
constexpr T divide_up(T value, std::type_identity_t<T> divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
constexpr T round_up(T value, std::type_identity_t<T> multiple) {
  return divide_up(value, multiple) * multiple;
}

// Zeroed address space that costs nothing until it is touched, in huge pages where allowed.
class Region {
 public:
  // What a `scratch` region holds lasts only until release_scratch.
  explicit Region(size_t bytes, bool scratch = false);
  ~Region();
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }

  // Becomes the part of an open file that starts at the first huge page from `offset`. The file
  // grows to hold it. Returns where it ends.
  size_t share(int file, size_t offset);
  // Linux gives a shared file no huge pages unless each is asked for, which this does, once.
  // False if one was refused.
  bool prepare(size_t offset, size_t bytes);
  // The same in two parts, so that threads can share the second, which clears the memory.
  void claim(size_t offset, size_t bytes, std::vector<std::byte*>& huge_pages);
  static bool make_huge(std::byte* page);

 private:
  std::vector<std::atomic<bool>> prepared_;  // for each huge page, if it is shared
  void* mapping_;
  size_t mapped_;
  std::byte* data_;
  size_t size_;
};

// Lays matrices end to end, so that they share huge pages although the packed size of each is
// known only once it is written. One arena serves one thread, and one matrix at a time.
class Arena {
 public:
  // In private memory, or else at the end of an open file, which several arenas may share.
  explicit Arena(int file = -1) : file_(file) {}
  ~Arena() { trim(); }
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  // Room for up to `bytes`, which lives as long as the pointer does.
  std::shared_ptr<std::byte> reserve(size_t bytes);
  // Hands back all of the last reservation but its first `bytes`.
  void keep(size_t bytes);
  // Of the last reservation, in the file.
  size_t offset() const { return start_ + last_; }

 private:
  void trim();

  const int file_;
  std::shared_ptr<Region> region_;
  size_t start_ = 0;  // of the region, in the file
  size_t last_ = 0;
  size_t used_ = 0;
};

// A buffer that grows to its largest use. Kernels keep one per thread and purpose.
class Scratch {
 public:
  // Earlier contents and pointers are lost.
  template <class T>
  T* get(size_t count) {
    if (count * sizeof(T) > capacity_) grow(count * sizeof(T));
    fence(data_.get(), count * sizeof(T), capacity_);
    return static_cast<T*>(data_.get());
  }

 private:
  struct Free {
    void operator()(void* data) const;
  };
  void grow(size_t bytes);

  std::unique_ptr<void, Free> data_;
  size_t capacity_ = 0;
};

// Gives the pages of all scratch memory back to the system, until they are next touched. No program
// of this process may be running or paused, and every result is lost.
void release_scratch();

}  // namespace selfright
