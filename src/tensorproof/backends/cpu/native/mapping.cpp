#include "mapping.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <future>
#include <list>
#include <mutex>
#include <new>
#include <string>
#include <system_error>
#include <thread>
#include <vector>

#ifdef __linux__
#include <linux/magic.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#endif

namespace tp {
namespace {

constexpr std::size_t kHugePage = std::size_t(2) << 20;

struct Span {
  char* at;
  std::size_t bytes;
  off_t offset;
};

// Null if there is no memory. It has room to begin anywhere in a huge page.
char* reserve(std::size_t bytes) {
  void* base =
      mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (base == MAP_FAILED) return nullptr;
#ifdef MADV_HUGEPAGE
  madvise(base, bytes + kHugePage, MADV_HUGEPAGE);
#endif
  return static_cast<char*>(base);
}

char* in_phase(char* base, std::uintptr_t phase) {
  return base + (phase - reinterpret_cast<std::uintptr_t>(base)) % kHugePage;
}

#ifdef __linux__

// It is ignored by default, and goes to the watching thread alone.
constexpr int kSignal = SIGURG;
// Each costs two of the 65,530 mappings that a process may usually have.
constexpr std::size_t kMostSpans = 8192;
// At a time, which bounds the memory that is held twice.
constexpr std::size_t kCopiedBytes = std::size_t(32) << 20;
constexpr int kPopulateRead = 22;  // from Linux 5.14 on, and not in older headers

struct LeasedFile {
  int descriptor;
  struct stat status;
  std::vector<Span> spans;
  int childs_descriptor = -1;  // during a fork
};

struct Registry {
  std::mutex mutex;
  std::list<LeasedFile> files;
  pid_t watcher = 0;
};

// Never destroyed, since arrays are freed until the very end.
Registry& registry = *new Registry;

std::string path_of(int descriptor, const char* folder = "fd") {
  return std::string("/proc/self/") + folder + "/" + std::to_string(descriptor);
}

// A lease does not hold back a writer on another machine, or outside a virtual one.
bool is_local(int descriptor) {
  struct statfs system;
  if (fstatfs(descriptor, &system) != 0) return false;
  for (const unsigned kind :
       {unsigned(EXT4_SUPER_MAGIC), unsigned(XFS_SUPER_MAGIC), unsigned(BTRFS_SUPER_MAGIC),
        unsigned(F2FS_SUPER_MAGIC), unsigned(TMPFS_MAGIC), unsigned(OVERLAYFS_SUPER_MAGIC)}) {
    if (unsigned(system.f_type) == kind) return true;
  }
  return false;
}

bool signal_watcher_for(int descriptor) {
  const f_owner_ex owner{F_OWNER_TID, registry.watcher};
  return fcntl(descriptor, F_SETOWN_EX, &owner) == 0 && fcntl(descriptor, F_SETSIG, kSignal) == 0;
}

// A new descriptor of the same file with a lease of its own, or -1. Linux refuses one for another
// user's file, and for one that is open for writing.
int leased(int descriptor) {
  const int own = open(path_of(descriptor).c_str(), O_RDONLY | O_CLOEXEC);
  if (own < 0) return -1;
  if (signal_watcher_for(own) && fcntl(own, F_SETLEASE, F_RDLCK) == 0) return own;
  close(own);
  return -1;
}

// Closing is not enough, since a forked child's mappings keep the file open.
void let_go(const LeasedFile& file) {
  fcntl(file.descriptor, F_SETLEASE, F_UNLCK);
  close(file.descriptor);
}

// Linux ends a lease by force after 45 seconds, as when this process was stopped for that long.
bool is_intact(const LeasedFile& file) {
  struct stat now;
  if (fstat(file.descriptor, &now) == 0 && now.st_size == file.status.st_size &&
      now.st_mtim.tv_sec == file.status.st_mtim.tv_sec &&
      now.st_mtim.tv_nsec == file.status.st_mtim.tv_nsec) {
    return true;
  }
  // The time can be set without a write, and only this tells a lease that is ending from none.
  char text[1024] = {};
  const int info = open(path_of(file.descriptor, "fdinfo").c_str(), O_RDONLY | O_CLOEXEC);
  const bool is_held = info >= 0 && read(info, text, sizeof text - 1) > 0 && strstr(text, "LEASE");
  if (info >= 0) close(info);
  return is_held;
}

bool read_all(int descriptor, char* to, std::size_t bytes, off_t offset) {
  while (bytes > 0) {
    const ssize_t count = pread(descriptor, to, bytes, offset);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return false;
    to += count, bytes -= count, offset += count;
  }
  return true;
}

void complain(const LeasedFile& file, const char* trouble) {
  char name[4096] = {};
  const bool is_known = readlink(path_of(file.descriptor).c_str(), name, sizeof name - 1) > 0;
  dprintf(STDERR_FILENO, "tensorproof: %s %s\n", is_known ? name : "a model's file", trouble);
}

// Other threads may read on meanwhile, since `mremap` swaps the pages in one step.
void replace_by_copies(const LeasedFile& file) {
  bool is_lost = false;
  for (const Span& span : file.spans) {
    for (std::size_t done = 0; done < span.bytes; done += kCopiedBytes) {
      const std::size_t bytes = std::min(kCopiedBytes, span.bytes - done);
      char *const place = span.at + done, *const base = reserve(bytes);
      char* const copy = base ? in_phase(base, reinterpret_cast<std::uintptr_t>(place)) : nullptr;
      if (copy && !is_lost &&
          !(read_all(file.descriptor, copy, bytes, span.offset + done) && is_intact(file))) {
        complain(file,
                 "changed before its weights could be copied, so they are now NaN; "
                 "load the model again");
        is_lost = true;
      }
      if (copy && is_lost) std::memset(copy, 0xff, bytes);
      if (!copy || mremap(copy, bytes, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, place) == MAP_FAILED) {
        complain(file, "is about to change, and there is no memory for a copy of its weights");
        std::abort();
      }
      // Another thread may by now have been given the gap between these.
      if (copy > base) munmap(base, copy - base);
      munmap(copy + bytes, kHugePage - (copy - base));
    }
  }
}

template <class Test>
void give_up_files(Test is_due) {
  registry.files.remove_if([&](LeasedFile& file) {
    if (!is_due(file)) return false;
    replace_by_copies(file);
    let_go(file);
    return true;
  });
}

// It is no thread of Python's, since the writer that waits may hold the interpreter's lock.
void watch(std::promise<pid_t> started) {
  started.set_value(pid_t(syscall(SYS_gettid)));
  sigset_t awaited;
  sigemptyset(&awaited);
  sigaddset(&awaited, kSignal);
  for (;; sigwaitinfo(&awaited, nullptr)) {
    const std::lock_guard<std::mutex> lock(registry.mutex);
    give_up_files([](LeasedFile& file) { return fcntl(file.descriptor, F_GETLEASE) != F_RDLCK; });
  }
}

bool has_watcher() {
  if (registry.watcher != 0) return true;
  sigset_t all, previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  try {
    std::promise<pid_t> started;
    std::future<pid_t> id = started.get_future();
    std::thread(watch, std::move(started)).detach();
    registry.watcher = id.get();
  } catch (const std::system_error&) {
  }
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  return registry.watcher != 0;
}

// A child's leases are taken before it exists, so that no writer can come between.
void before_fork() {
  registry.mutex.lock();
  give_up_files(
      [](LeasedFile& file) { return (file.childs_descriptor = leased(file.descriptor)) < 0; });
}

void in_parent() {
  for (const LeasedFile& file : registry.files) close(file.childs_descriptor);
  registry.mutex.unlock();
}

void in_child() {
  registry.watcher = 0;
  give_up_files([](LeasedFile& file) {
    close(file.descriptor);
    file.descriptor = file.childs_descriptor;
    return !(has_watcher() && signal_watcher_for(file.descriptor));
  });
  registry.mutex.unlock();
}

[[maybe_unused]] const int at_fork = pthread_atfork(before_fork, in_parent, in_child);

LeasedFile* leased_file(int descriptor) {
  struct stat status;
  if (fstat(descriptor, &status) != 0) return nullptr;
  std::size_t spans = 0;
  LeasedFile* known = nullptr;
  for (LeasedFile& file : registry.files) {
    spans += file.spans.size();
    if (file.status.st_dev == status.st_dev && file.status.st_ino == status.st_ino) known = &file;
  }
  if (spans >= kMostSpans) return nullptr;
  if (known) return known;
  const int own = is_local(descriptor) && has_watcher() ? leased(descriptor) : -1;
  return own < 0 ? nullptr : &registry.files.emplace_back(LeasedFile{own, status, {}});
}

bool map_pages(Span span, int descriptor) {
  {
    const std::lock_guard<std::mutex> lock(registry.mutex);
    LeasedFile* file = leased_file(descriptor);
    if (file == nullptr) return false;
    if (mmap(span.at, span.bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED, file->descriptor,
             span.offset) == MAP_FAILED) {
      throw std::bad_alloc();
    }
    file->spans.push_back(span);
  }
  madvise(span.at, span.bytes, MADV_HUGEPAGE);
  // Now, so that a file that cannot be read is an error of the load, which then reads it.
  return madvise(span.at, span.bytes, kPopulateRead) == 0 || errno == EINVAL;
}

void forget_pages(const char* begin, const char* end) {
  const std::lock_guard<std::mutex> lock(registry.mutex);
  give_up_files([&](LeasedFile& file) {
    const auto is_inside = [&](const Span& span) { return begin <= span.at && span.at < end; };
    file.spans.erase(std::remove_if(file.spans.begin(), file.spans.end(), is_inside),
                     file.spans.end());
    return file.spans.empty();
  });
}

#else

// Other systems have no leases.
bool map_pages(Span, int) { return false; }
void forget_pages(const char*, const char*) {}

#endif

}  // namespace

MappedBlock::MappedBlock(std::size_t size, std::int64_t phase) : bytes(size), base_(reserve(size)) {
  if (base_ == nullptr) throw std::bad_alloc();
  data = in_phase(base_, phase);
}

MappedBlock::~MappedBlock() {
  forget_pages(base_, data + bytes);
  munmap(base_, bytes + kHugePage);
}

MappedBlock::Range MappedBlock::map(Range wanted, int descriptor, std::int64_t offset) {
  const std::size_t page = sysconf(_SC_PAGESIZE), lead = -std::size_t(offset) % page;
  const std::size_t start = wanted.start + lead;
  const Range none{wanted.start, wanted.start};
  if (start + page > std::min(wanted.stop, bytes) ||
      reinterpret_cast<std::uintptr_t>(data + start) % page != 0)
    return none;
  const std::size_t count = (std::min(wanted.stop, bytes) - start) / page * page;
  const bool is_mapped = map_pages({data + start, count, off_t(offset + lead)}, descriptor);
  return is_mapped ? Range{start, start + count} : none;
}

}  // namespace tp
