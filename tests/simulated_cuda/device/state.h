// What one process knows of its cards.

#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <condition_variable>
#include <cstring>
#include <map>
#include <sstream>

extern "C" {
int PyGILState_Check();
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
}

namespace {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::IValue;
using c10::Stream;

constexpr auto CUDA = c10::DeviceType::CUDA;
constexpr int MOST_CARDS = 8;
// Device addresses are not canonical, so that the host crashes if it follows one.
constexpr uintptr_t OFF_HOST = uintptr_t{1} << 60;

// For each stream, the last of its kernels that is known to be over.
struct Clock : std::vector<int64_t> {
  int64_t of(size_t stream) const { return stream < size() ? data()[stream] : 0; }
  int64_t tick(size_t stream) {
    resize(std::max(size(), stream + 1));
    return ++data()[stream];
  }
  void join(const Clock& other) {
    resize(std::max(size(), other.size()));
    for (size_t n = 0; n < other.size(); ++n) data()[n] = std::max(data()[n], other[n]);
  }
};

struct Moment {
  int stream;
  int64_t time;
  bool precedes(const Clock& clock) const { return time <= clock.of(stream); }
};

struct Access {
  Moment when;
  int64_t begin, end;
  bool writes;
  const char* name;
};

struct Block {
  c10::Storage host;
  DeviceIndex card;
  int stream;
  size_t bytes;
  std::vector<Access> accesses;
  std::vector<int> recorded_streams;
  std::vector<int> collectives;
};

struct Use {
  Tensor tensor;
  bool writes;
};

// A copy from or to pinned memory. `data` is what the host held, or what it is going to get.
struct LateCopy {
  Moment when;
  Tensor pinned, data;
  bool to_host;
};

// A kernel that does not run at once: a collective, or one that hangs.
struct Pending {
  Moment when;
  Clock after;
  bool is_stuck = false, hangs = false;
};

struct Card {
  bool has_context = false;
  size_t used = 0, peak = 0;
  at::Generator generator;
};

struct State {
  std::recursive_mutex mutex;
  std::condition_variable_any changed;
  int count = 0;
  size_t limit = size_t{16} << 30;
  bool is_started = false, is_forked = false;
  Card cards[MOST_CARDS];
  // The first streams are the cards' default streams.
  std::vector<Clock> streams{MOST_CARDS};
  std::vector<DeviceIndex> card_of_stream{0, 1, 2, 3, 4, 5, 6, 7};
  Clock host;
  std::vector<LateCopy> late;
  std::map<int, Pending> pending;
  int last_pending = 0;
  // A failed kernel shows at the next wait, and from then on in every call.
  std::string error;
  bool error_is_known = false;
  std::vector<std::pair<Block, Access>> freed_early;
  std::map<const char*, size_t> pinned;
  int64_t kernels = 0, waits = 0;
  bool tells_of_waits = false;
  void (*tell)(const char*, const char*) = nullptr;
};

State& state = *new State;
using Lock = std::unique_lock<std::recursive_mutex>;
using Findings = std::vector<std::string>;

thread_local DeviceIndex current_card = 0;
thread_local int current_streams[MOST_CARDS] = {0, 1, 2, 3, 4, 5, 6, 7};

// As CUDA does, this follows the environment until its first use.
int card_count() {
  if (state.is_started) return state.count;
  const char *all = std::getenv("SIMULATED_CARDS"), *visible = std::getenv("CUDA_VISIBLE_DEVICES");
  int present = all ? std::min(std::atoi(all), MOST_CARDS) : 0, count = 0;
  std::istringstream listed(visible ? visible : "");
  for (int card; listed >> card && 0 <= card && card < present; listed.ignore()) ++count;
  return state.count = visible ? count : present;
}

void require_sound(bool waits) {
  Lock lock(state.mutex);
  state.error_is_known |= waits && !state.error.empty();
  if (state.error_is_known)
    throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, 0, "CUDA error: " + state.error);
}

DeviceIndex card_of(Device device) {
  DeviceIndex card = device.has_index() ? device.index() : current_card;
  TORCH_CHECK(card < card_count(), "CUDA error: invalid device ordinal");
  return card;
}

void touch(DeviceIndex card) {
  TORCH_CHECK(!state.is_forked, "Cannot re-initialize CUDA in forked subprocess.");
  card_count();
  state.is_started = state.cards[card].has_context = true;
}

// It takes the GIL, so the lock must not be held.
void tell(const Findings& findings) {
  for (auto& finding : findings) state.tell("race", finding.c_str());
}

template <class Condition>
void block_until(Condition is_met) {
  if (Lock lock(state.mutex); is_met()) return;
  void* thread = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
  {
    Lock lock(state.mutex);
    state.changed.wait(lock, is_met);
  }
  if (thread) PyEval_RestoreThread(thread);
}

}  // namespace
