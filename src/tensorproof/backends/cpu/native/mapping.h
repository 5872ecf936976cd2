// Weights that begin in the system's cache of a file, so that a first token waits for no copy. A
// thread soon copies them all the same, since that cache's small pages are slower to stream.
//
// A plain mapping would follow a later write, and kill the process if the file were cut short. So
// each mapped file is leased: Linux then holds back whoever opens it for writing and signals a
// thread of ours, which puts a copy in the place of the mapped pages and only then lets go.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace tp {

// Fresh memory, parts of which may be a file's pages.
class MappedBlock {
 public:
  // It begins `phase` bytes into a huge page, since only like places of pages can meet.
  MappedBlock(std::size_t size, std::int64_t phase);
  ~MappedBlock();
  MappedBlock(const MappedBlock&) = delete;

  struct Range {
    std::size_t start, stop;
  };

  // Puts the file's bytes from `offset` on into as much of `wanted` as it safely can, which may be
  // none, and gives that part. The parts come in order.
  Range map(Range wanted, int descriptor, std::int64_t offset);

  // After the last `map`, has a thread fetch the mapped pages and clear the others. Copying
  // begins after `seconds`.
  void prefetch(double seconds) const;

  // Has all the pages of such a part at hand. False if the file cannot be read, at which a plain
  // touch would kill the process.
  bool fetch(Range mapped) const;

  const std::size_t bytes;
  char* data;

 private:
  char* const base_;
  std::vector<Range> mapped_;
};

// Copies what is still mapped, so that no such work goes on beside a timing.
void finish_copying();

}  // namespace tp
