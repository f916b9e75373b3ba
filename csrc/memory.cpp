#include "memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <new>
#include <string>
#include <system_error>

namespace selfright {
namespace {
constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kFence = 4096;  // aligning a mapping always leaves this much spare at its end
#ifdef __SANITIZE_ADDRESS__
constexpr size_t kArenaRegion = 0;  // each matrix then ends at a fence
#else
constexpr size_t kArenaRegion = size_t{256} << 20;
#endif
}  // namespace

Region::Region(size_t bytes) : mapped_(round_up(bytes, kHugePage) + kHugePage), size_(bytes) {
  mapping_ = mmap(nullptr, mapped_, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping_ == MAP_FAILED) {
    throw std::system_error(errno, std::generic_category(),
                            "could not reserve " + std::to_string(bytes >> 20) + " MiB of memory");
  }
  data_ = reinterpret_cast<std::byte*>(round_up(reinterpret_cast<uintptr_t>(mapping_), kHugePage));
  fence(data_ + size_, 0, kFence);
#ifdef MADV_HUGEPAGE
  // Only a wish: a container may forbid it.
  if (bytes >= kHugePage) madvise(data_, bytes, MADV_HUGEPAGE);
#endif
}

size_t Region::share(int file, size_t offset) {
  const size_t start = round_up(offset, kHugePage), bytes = round_up(size_, kHugePage);
  if (bytes == 0) return offset;
  const off_t end = off_t(start + bytes);
  if ((lseek(file, 0, SEEK_END) < end && ftruncate(file, end) != 0) ||
      mmap(data_, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, off_t(start)) ==
          MAP_FAILED) {
    throw std::system_error(errno, std::generic_category(),
                            "could not share " + std::to_string(bytes >> 20) + " MiB of memory");
  }
  prepared_ = std::vector<std::atomic<bool>>(bytes / kHugePage);
  return start + bytes;
}

void Region::prepare(size_t offset, size_t bytes) {
  const size_t end = std::min(divide_up(offset + bytes, kHugePage), prepared_.size());
  for (size_t page = offset / kHugePage; page < end; ++page) {
    if (prepared_[page].load(std::memory_order_relaxed) || prepared_[page].exchange(true)) continue;
#ifdef __linux__
    constexpr int kCollapse = 25;  // MADV_COLLAPSE, since Linux 6.1. It needs one small page there.
    std::byte* start = data_ + page * kHugePage;
    [[maybe_unused]] const std::byte first = *static_cast<volatile std::byte*>(start);
    madvise(start, kHugePage, kCollapse);  // only a wish
#endif
  }
}

Region::~Region() {
  fence(data_ + size_, kFence, kFence);
  munmap(mapping_, mapped_);
}

std::shared_ptr<std::byte> Arena::reserve(size_t bytes) {
  if (!region_ || used_ + bytes > region_->size()) {
    region_ = std::make_shared<Region>(std::max(bytes, kArenaRegion));
    used_ = 0;
  }
  last_ = used_;
  keep(bytes);
  return {region_, region_->data() + last_};
}

void Arena::keep(size_t bytes) { used_ = last_ + round_up(bytes, kCacheLine); }

void Scratch::grow(size_t bytes) {
  const size_t capacity = round_up(std::max(bytes, capacity_ + capacity_ / 2), kCacheLine);
  void* data = std::aligned_alloc(kCacheLine, capacity);
  if (!data) throw std::bad_alloc();
  data_.reset(data);
  capacity_ = capacity;
}

}  // namespace selfright
