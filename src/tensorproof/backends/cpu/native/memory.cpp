#include "memory.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <new>
#include <utility>

#include "kept_blocks.h"

namespace tp {
namespace {

constexpr std::size_t kLine = 64;
constexpr std::size_t kHugePage = std::size_t(2) << 20;
constexpr std::size_t kMappedFrom = std::size_t(1) << 19;
constexpr std::size_t kKeptBytes = std::size_t(256) << 20;
constexpr int kKeptBlocks = 64, kMostKeptBlocks = 2048;

// AddressSanitizer sees an overrun or a stale pointer only in exact, fresh allocations.
#ifdef TP_EXACT_ALLOCATIONS
constexpr bool kExact = true;
#else
constexpr bool kExact = false;
#endif

// Eight sizes to each doubling, so that similar requests find each other's blocks.
std::size_t size_class(std::size_t bytes) {
  std::size_t step = kLine;
  while (step * 16 < bytes) step *= 2;
  return (std::max(bytes, kLine) + step - 1) / step * step;
}

char* obtain(std::size_t bytes) {
  if (kExact || bytes < kMappedFrom) {
    void* data = nullptr;
    return posix_memalign(&data, kLine, bytes) == 0 ? static_cast<char*>(data) : nullptr;
  }
  void* mapped =
      mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  const std::size_t lead = -reinterpret_cast<std::uintptr_t>(mapped) % kHugePage;
  char* data = static_cast<char*>(mapped) + lead;
  if (lead > 0) munmap(mapped, lead);
  munmap(data + bytes, kHugePage - lead);
#ifdef MADV_HUGEPAGE
  madvise(data, bytes, MADV_HUGEPAGE);
#endif
  return data;
}

void give_back(char* data, std::size_t bytes) {
  if (kExact || bytes < kMappedFrom) {
    std::free(data);
  } else {
    munmap(data, bytes);
  }
}

// Freed blocks, oldest first.
class BlockCache {
 public:
  std::mutex mutex;

  char* take(std::size_t bytes) {
    std::lock_guard<std::mutex> lock(mutex);
    for (int i = count_ - 1; i >= 0; --i) {
      if (blocks_[i].bytes == bytes) return remove(i);
    }
    return nullptr;
  }

  void keep(char* data, std::size_t bytes) {
    if (kExact || bytes > kKeptBytes + extra_) return give_back(data, bytes);
    std::lock_guard<std::mutex> lock(mutex);
    make_room(bytes);
    blocks_[count_++] = {data, bytes};
    total_ += bytes;
  }

  void allow(std::size_t extra) {
    std::lock_guard<std::mutex> lock(mutex);
    extra_ = extra;
    make_room(0);
  }

  void clear() {
    std::lock_guard<std::mutex> lock(mutex);
    while (count_ > 0) {
      const std::size_t bytes = blocks_[count_ - 1].bytes;
      give_back(remove(count_ - 1), bytes);
    }
  }

 private:
  struct FreeBlock {
    char* data;
    std::size_t bytes;
  };

  void make_room(std::size_t bytes) {
    const int most = extra_ > 0 ? kMostKeptBlocks : kKeptBlocks;
    while (count_ > 0 && (count_ >= most || total_ + bytes > kKeptBytes + extra_)) {
      const std::size_t oldest = blocks_[0].bytes;
      give_back(remove(0), oldest);
    }
  }

  char* remove(int i) {
    const FreeBlock removed = blocks_[i];
    std::copy(blocks_ + i + 1, blocks_ + count_--, blocks_ + i);
    total_ -= removed.bytes;
    return removed.data;
  }

  FreeBlock blocks_[kMostKeptBlocks];
  int count_ = 0;
  std::size_t total_ = 0;
  std::atomic<std::size_t> extra_{0};
};

// Never destroyed, since arrays are freed until the very end. The lock is held across a fork, or
// the child could inherit it from a thread that it does not have.
BlockCache* const block_cache = [] {
  const auto unlock = [] { block_cache->mutex.unlock(); };
  pthread_atfork([] { block_cache->mutex.lock(); }, unlock, unlock);
  return new BlockCache;
}();

thread_local std::unique_ptr<Block> area;
thread_local std::size_t area_size = 0;

}  // namespace

Block::Block(std::size_t bytes) : capacity_(kExact ? bytes : size_class(bytes)) {
  data = block_cache->take(capacity_);
  if (data == nullptr) data = obtain(capacity_);
  if (data == nullptr) throw std::bad_alloc();
}

Block::~Block() { block_cache->keep(data, capacity_); }

void release_kept_blocks() { block_cache->clear(); }

void keep_extra_bytes(std::size_t bytes) { block_cache->allow(bytes); }

char* scratch(std::size_t bytes) {
  if (kExact || !area || bytes > area_size) {
    // A whole huge page is contiguous in the caches too, so packed tiles never evict each other.
    const std::size_t wanted = kExact ? bytes : std::max(bytes, kHugePage);
    area = std::make_unique<Block>(wanted);
    area_size = wanted;
  }
  return area->data;
}

OtherScratch::OtherScratch() : area_(area.release()), size_(std::exchange(area_size, 0)) {}

OtherScratch::~OtherScratch() {
  area.reset(area_);
  area_size = size_;
}

}  // namespace tp
