#include "memory.h"

#include <sys/mman.h>
#include <unistd.h>
#ifdef __GLIBC__
#include <malloc.h>
#endif

#include <algorithm>
#include <cerrno>
#include <map>
#include <mutex>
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

struct ScratchBlocks {
  // It is never destroyed, since a thread's buffers may outlast the statics.
  static ScratchBlocks& all() {
    static ScratchBlocks& blocks = *new ScratchBlocks;
    return blocks;
  }
  void add(void* data, size_t bytes) {
    const std::lock_guard lock(mutex);
    sizes[data] = bytes;
  }
  void remove(void* data) {
    const std::lock_guard lock(mutex);
    sizes.erase(data);
  }

  std::mutex mutex;
  std::map<void*, size_t> sizes;
};

}  // namespace

Region::Region(size_t bytes, bool scratch)
    : mapped_(round_up(bytes, kHugePage) + kHugePage), size_(bytes) {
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
  if (scratch) ScratchBlocks::all().add(data_, bytes);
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

bool Region::prepare(size_t offset, size_t bytes) {
  std::vector<std::byte*> pages;
  claim(offset, bytes, pages);
  bool granted = true;
  for (std::byte* page : pages) granted &= make_huge(page);
  return granted;
}

void Region::claim(size_t offset, size_t bytes, std::vector<std::byte*>& huge_pages) {
  const size_t end = std::min(divide_up(offset + bytes, kHugePage), prepared_.size());
  for (size_t page = offset / kHugePage; page < end; ++page) {
    if (prepared_[page].load(std::memory_order_relaxed) || prepared_[page].exchange(true)) continue;
    huge_pages.push_back(data_ + page * kHugePage);
  }
}

bool Region::make_huge([[maybe_unused]] std::byte* page) {
#ifdef __linux__
  constexpr int kCollapse = 25;  // MADV_COLLAPSE, since Linux 6.1. It needs one small page there.
  [[maybe_unused]] const std::byte first = *static_cast<volatile std::byte*>(page);
  return madvise(page, kHugePage, kCollapse) == 0;
#else
  return true;
#endif
}

Region::~Region() {
  ScratchBlocks::all().remove(data_);
  fence(data_ + size_, kFence, kFence);
  munmap(mapping_, mapped_);
}

std::shared_ptr<std::byte> Arena::reserve(size_t bytes) {
  if (!region_ || used_ + bytes > region_->size()) {
    trim();
    region_ = std::make_shared<Region>(std::max(bytes, kArenaRegion));
    used_ = 0;
    if (file_ >= 0) {
      static std::mutex growing;
      const std::lock_guard lock(growing);
      start_ = round_up(size_t(lseek(file_, 0, SEEK_END)), kHugePage);
      region_->share(file_, start_);
    }
  }
  last_ = used_;
  keep(bytes);
  region_->prepare(last_, bytes);
  return {region_, region_->data() + last_};
}

void Arena::keep(size_t bytes) { used_ = last_ + round_up(bytes, kCacheLine); }

// A file's pages were made for all that was reserved, and not only for what was kept.
void Arena::trim() {
#ifdef MADV_REMOVE
  if (file_ < 0 || !region_) return;
  const size_t first = round_up(used_, kHugePage), end = round_up(region_->size(), kHugePage);
  if (first < end) madvise(region_->data() + first, end - first, MADV_REMOVE);
#endif
}

void Scratch::Free::operator()(void* data) const {
  ScratchBlocks::all().remove(data);
  std::free(data);
}

void Scratch::grow(size_t bytes) {
  const size_t capacity = round_up(std::max(bytes, capacity_ + capacity_ / 2), kCacheLine);
  void* data = std::aligned_alloc(kCacheLine, capacity);
  if (!data) throw std::bad_alloc();
  data_.reset(data);
  capacity_ = capacity;
  ScratchBlocks::all().add(data, capacity);
}

void release_scratch() {
  ScratchBlocks& blocks = ScratchBlocks::all();
  const std::lock_guard lock(blocks.mutex);
  const uintptr_t page = sysconf(_SC_PAGESIZE);
  for (const auto& [data, bytes] : blocks.sizes) {
    const uintptr_t first = round_up(uintptr_t(data), page);
    const uintptr_t end = (uintptr_t(data) + bytes) / page * page;
    if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_DONTNEED);
  }
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

}  // namespace selfright
