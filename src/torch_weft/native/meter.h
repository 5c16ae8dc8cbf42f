// Adds up the time of each kind of call. `diagnostics/meter.py` is the same in Python.
#pragma once

#include <array>
#include <chrono>

#include "values.h"

namespace weft {

using Clock = std::chrono::steady_clock;
enum class Kind { kDirect, kRecorded, kRead, kCopy };

// It takes no lock, so threads that race may lose a call's count.
class Meter {
 public:
  // True if it is time for Python to look at the stack, and see whose line this is.
  bool note(Kind kind, Clock::time_point start, Clock::time_point end) {
    Tally& tally = tallies_[static_cast<size_t>(kind)];
    Clock::rep now = end.time_since_epoch().count();
    Clock::rep gap = start.time_since_epoch().count() - last_end_;
    last_end_.store(now, std::memory_order_relaxed);
    add(tally.calls, 1);
    add(tally.inside, (end - start).count());
    if (gap > 0 && gap < kLongestGap.count()) add(tally.before, gap);
    Clock::rep progress = kind == Kind::kRead ? now : tally.inside + tally.before;
    if (progress < tally.next_sample) return false;
    tally.next_sample = progress + kSampleInterval.count();
    return true;
  }

  // The time since the last call has been counted elsewhere.
  void forget_gap() { last_end_ = 0; }

  // For each kind: its calls, the seconds in them, and the seconds just before them.
  std::array<std::tuple<int64_t, double, double>, 4> read() const {
    auto seconds = [](Clock::rep ticks) {
      return std::chrono::duration<double>(Clock::duration(ticks)).count();
    };
    std::array<std::tuple<int64_t, double, double>, 4> totals;
    std::ranges::transform(tallies_, totals.begin(), [&](const Tally& tally) {
      return std::tuple(tally.calls.load(), seconds(tally.inside), seconds(tally.before));
    });
    return totals;
  }

 private:
  using Total = std::atomic<Clock::rep>;
  struct Tally {
    Total calls = 0, inside = 0, before = 0, next_sample = 0;
  };
  static constexpr Clock::duration kLongestGap = std::chrono::microseconds(200);
  static constexpr Clock::duration kSampleInterval = std::chrono::milliseconds(10);

  static void add(Total& total, Clock::rep amount) {
    total.store(total + amount, std::memory_order_relaxed);
  }

  std::array<Tally, 4> tallies_;
  Total last_end_ = 0;
};

inline Meter meter;

inline void note(Kind kind, Clock::time_point start, Clock::time_point end) {
  if (!meter.note(kind, start, end)) return;
  Gil gil;
  gil.take();
  python->on_sample(static_cast<int>(kind));
}

// For a call that is too short to be worth a second look at the clock.
inline void note(Kind kind) {
  Clock::time_point now = Clock::now();
  note(kind, now, now);
}

template <typename Work>
at::Tensor copying(Work work) {
  Clock::time_point start = Clock::now();
  at::Tensor copy = work();
  note(Kind::kCopy, start, Clock::now());
  return copy;
}

}  // namespace weft
